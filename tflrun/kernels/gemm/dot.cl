// The panels of a tile of dot products. Narrow weights that several blocks of rows read are widened once.
local float* const unpacked = patches + BM * DEPTH;
ROLLED for (int panel = first_panel; panel < MIN(first_panel + SPAN, PANELS); panel++) {
    const int first = group * OUTPUTS + panel * LANES, last = group * OUTPUTS + OUTPUTS - 1;
    ROLLED for (int n = 0; n < (UNPACKS ? LANES : 0); n++)
        for (int k = 0; k < DEPTH; k += LANES) *(local FLOATS*)(unpacked + n * DEPTH + k) = WEIGHTS_AT(first + n, k);
    ROLLED for (int m = 0; m < rows; m += MR) {
        union {
            SUMS vectors[MR];
            VEC(T) pieces[MR][LANES / V];
        } totals;
        $multiply(args, patches + m * DEPTH, unpacked, first, last, totals.vectors);
        ROLLED for (int n = 0; n < MIN(LANES, OUTPUTS - panel * LANES); n += V)
            ROLLED for (int i = 0; i < MIN(MR, rows - m); i++) STORE(m0 + m + i, first + n, totals.pieces[i][n / V]);
    }
}
#undef SUMS
#undef FOLD
#undef WEIGHTS_AT
#undef NR
#undef PANELS
