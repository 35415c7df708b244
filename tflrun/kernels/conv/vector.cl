// Convolution on a CPU. A tile's patches are unpacked to floats once, and then multiplied block by block.
#define NR (NV * LANES)
#define PANELS CEIL_DIV(OUTPUTS, NR)

const int first_panel = MOD(tile, CEIL_DIV(PANELS, SPAN)) * SPAN;
const int group = MOD(DIV(tile, CEIL_DIV(PANELS, SPAN)), GROUPS);
const int m0 = DIV(tile, CEIL_DIV(PANELS, SPAN) * GROUPS) * BM, rows = MIN(BM, ROWS - m0);
local float* const patches = (local float*)scratch;

ROLLED for (int m = 0; m < CEIL_DIV(rows, MR) * MR; m++) {
    const int row = m0 + MIN(m, rows - 1);
    TAP_LOOP for (int t = 0; t < TAPS; t++) {
        local XF* const place = (local XF*)(patches + m * DEPTH + t * CHANNELS);
        if (TAP_INSIDE(row, t))
            for (int c = 0; c < CHANNELS / XV; c++)
                place[c] = CONVERT(XF, x(TAP_ROW(row, t), group * CHANNELS + c * XV)) - input_zero;
        else
            for (int c = 0; c < CHANNELS / XV; c++) place[c] = 0;
    }
}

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
