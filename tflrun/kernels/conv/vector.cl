// Convolution on a CPU. A tile's patches are unpacked to floats once; blocks of MR rows by NV vectors of outputs
// then stay in registers for the whole sum. Integers take the same way: RUN of their products fit a float exactly.
#pragma OPENCL FP_CONTRACT ON
#define FLOATS CAT(float, LANES)
#define SUMS CAT(T, LANES)
#define NR (NV * LANES)
#define PANELS CEIL_DIV(OUTPUTS, NR)

const int first_panel = MOD(tile, CEIL_DIV(PANELS, SPAN)) * SPAN, group = MOD(DIV(tile, CEIL_DIV(PANELS, SPAN)), GROUPS);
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
        SUMS totals[MR][NV];
        ROLLED for (int start = 0; start < DEPTH; start += RUN) {
            FLOATS sums[MR][NV];
            UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < NV; j++) sums[i][j] = 0;
            ROLLED for (int k = start; k < MIN(start + RUN, DEPTH); k++) {
                FLOATS w[NV];
                UNROLL for (int j = 0; j < NV; j++)
                    w[j] = CONVERT(FLOATS, weights((group * PANELS + panel) * DEPTH + k, j * LANES));
                UNROLL for (int i = 0; i < MR; i++)
                    UNROLL for (int j = 0; j < NV; j++) sums[i][j] = patches[(m + i) * DEPTH + k] * w[j] + sums[i][j];
            }
            UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < NV; j++)
                totals[i][j] = start ? totals[i][j] + CONVERT(SUMS, sums[i][j]) : CONVERT(SUMS, sums[i][j]);
        }
        ROLLED for (int n = 0; n < MIN(NR, OUTPUTS - panel * NR); n += V)
            ROLLED for (int i = 0; i < MIN(MR, rows - m); i++)
                STORE(m0 + m + i, group * OUTPUTS + panel * NR + n, *(VEC(T)*)((T*)totals[i] + n));
    }
}
#undef FLOATS
#undef SUMS
#undef NR
#undef PANELS
