// Stores a value that can be computed anywhere on its own. An item is V columns of DEPTH neighbouring rows, so
// that what depends on the column alone is loaded once.
#define ACROSS (COLUMNS / V)
#if WG == 1 && DEPTH == 1 && SPAN % ACROSS == 0
const int first = tile * (SPAN / ACROSS), count = MIN(SPAN / ACROSS, ROWS - first);
ROLLED for (int row = first; row < first + count; row++)
    for (int col = 0; col < COLUMNS; col += V) STORE(row, col, x(row, col));
#else
const int first = tile * SPAN, count = MIN(SPAN, CEIL_DIV((long)ROWS, DEPTH) * ACROSS - first);
ROLLED for (int i = LID; i < count; i += WG) {
    const int row = DIV(first + i, ACROSS) * DEPTH, col = MOD(first + i, ACROSS) * V;
    VEC(T) results[DEPTH];
    UNROLL for (int j = 0; j < DEPTH; j++) results[j] = x(row + (ROWS % DEPTH ? MIN(j, ROWS - 1 - row) : j), col);
    UNROLL for (int j = 0; j < DEPTH; j++)
        if (ROWS % DEPTH == 0 || j < ROWS - row) STORE(row + j, col, results[j]);
}
#endif
#undef ACROSS
