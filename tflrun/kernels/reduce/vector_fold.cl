// Reductions of integer rows on a CPU, in which each lane combines every XV-th element.
ROLLED for (int row = tile * SPAN; row < MIN((tile + 1) * SPAN, ROWS); row++) {
    CAT(T, XV) total = initial;
    for (int col = 0; col < COLUMNS; col += XV) {
        const CAT(T, XV) a = total, b = x(row, col);
        total = COMBINE;
    }
    ACROSS_VECTOR(CAT(T, XV), XV, total, COMBINE)
    STORE(row, 0, total.s0);
}
