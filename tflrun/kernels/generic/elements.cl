// Stores a value that can be computed anywhere on its own. An item is V columns of a row.
const int first = tile * SPAN + LID, count = MIN(SPAN, ITEMS - tile * SPAN);
int row = DIV(first, ACROSS), item = MOD(first, ACROSS);
ROLLED for (int i = LID; i < count; i += WG) {
    STORE(row, item * V, x(row, item * V));
    item += WG;
    if (item >= ACROSS) row += WG == 1 ? 1 : DIV(item, ACROSS), item = WG == 1 ? 0 : MOD(item, ACROSS);
}
