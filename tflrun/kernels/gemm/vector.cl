ROLLED for (int panel = first_panel; panel < MIN(first_panel + SPAN, PANELS); panel++) {
    ROLLED for (int m = 0; m < rows; m += MR) {
        union {
            CAT(T, LANES) vectors[MR][NV];
            VEC(T) pieces[MR][NR / V];
        } totals;
        $multiply(args, patches + m * DEPTH, (group * PANELS + panel) * DEPTH, totals.vectors);
        ROLLED for (int n = 0; n < MIN(NR, OUTPUTS - panel * NR); n += V)
            ROLLED for (int i = 0; i < MIN(MR, rows - m); i++)
                STORE(m0 + m + i, group * OUTPUTS + panel * NR + n, totals.pieces[i][n / V]);
    }
}
#undef NR
#undef PANELS
