// Combines the rows of a segment in their order. Whole blocks of rows have been combined beforehand, if BLOCK is set.
const int end = bounds(row + 1, 0);
int next = bounds(row, 0);
VEC(T) a = base(row, col);
#if BLOCK
const int head = next + MIN(end - next, MOD(BLOCK - MOD(next, BLOCK), BLOCK));
OVERLAPPED for (; next < head; next++) {
    const VEC(T) b = x(next, col);
    a = COMBINE;
}
OVERLAPPED for (; end - next >= BLOCK; next += BLOCK) {
    const VEC(T) b = blocks(DIV(next, BLOCK), col);
    a = COMBINE;
}
#endif
OVERLAPPED for (; next < end; next++) {
    const VEC(T) b = x(next, col);
    a = COMBINE;
}
return a;
