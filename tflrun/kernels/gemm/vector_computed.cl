// Weights that come at run time are unpacked too, panel by panel, behind the patches.
ROLLED for (int panel = first_panel; panel < MIN(first_panel + SPAN, PANELS); panel++) {
    ROLLED for (int k = 0; k < DEPTH; k += KV) {
        ROLLED for (int n = 0; n < NR; n++) {
            union {
                KF vector;
                float lanes[KV];
            } piece = {CONVERT(KF, given(group * OUTPUTS + MIN(panel * NR + n, OUTPUTS - 1), k)) - weight_zero};
            UNROLL for (int i = 0; i < KV; i++) patches[PANEL_START + (k + i) * NR + n] = piece.lanes[i];
        }
    }
    ROLLED for (int m = 0; m < rows; m += MR) {
        union {
            CAT(T, LANES) vectors[MR][NV];
            VEC(T) pieces[MR][NR / V];
        } totals;
        $multiply(args, patches + m * DEPTH, PANEL_START - m * DEPTH, totals.vectors);
        ROLLED for (int n = 0; n < MIN(NR, OUTPUTS - panel * NR); n += V)
            ROLLED for (int i = 0; i < MIN(MR, rows - m); i++)
                STORE(m0 + m + i, group * OUTPUTS + panel * NR + n, totals.pieces[i][n / V]);
    }
}
#undef NR
#undef PANELS
