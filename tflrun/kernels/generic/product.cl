// A convolution of any size. An item is a block of SIDE rows by SIDE outputs, whose sums are vectors along the channels.
// Rows and outputs beyond the end repeat the last one, and are not stored.
#pragma OPENCL FP_CONTRACT ON
#define TERMS(load, row, col, zero) (CONVERT(SUMS, load(row, col)) - zero)
const int panels = CEIL_DIV(OUTPUTS, SIDE), count = MIN(SPAN, ITEMS - tile * SPAN);
ROLLED for (int item = tile * SPAN + LID; item < tile * SPAN + count; item += WG) {
    const int m0 = DIV(item, panels * GROUPS) * SIDE, group = MOD(DIV(item, panels), GROUPS);
    const int n0 = group * OUTPUTS + MOD(item, panels) * SIDE, last = group * OUTPUTS + OUTPUTS - 1;
    SUMS sums[SIDE][SIDE];
    UNROLL for (int i = 0; i < SIDE; i++) UNROLL for (int j = 0; j < SIDE; j++) sums[i][j] = 0;
    ROLLED for (int t = 0; t < TAPS; t++) {
        int rows[SIDE];
        UNROLL for (int i = 0; i < SIDE; i++) {
            const int row = MIN(m0 + i, ROWS - 1);
            rows[i] = TAP_INSIDE(row, t) ? TAP_ROW(row, t) : -1;
        }
        ROLLED for (int c = 0; c < CHANNELS; c += LANES) {
            SUMS w[SIDE];
            UNROLL for (int j = 0; j < SIDE; j++) w[j] = TERMS(weights, MIN(n0 + j, last), t * CHANNELS + c, weight_zero);
            UNROLL for (int i = 0; i < SIDE; i++) {
                if (rows[i] < 0) continue;
                const SUMS a = TERMS(x, rows[i], group * CHANNELS + c, input_zero);
                UNROLL for (int j = 0; j < SIDE; j++) sums[i][j] = a * w[j] + sums[i][j];
            }
        }
    }
    T totals[SIDE][SIDE];
    UNROLL for (int i = 0; i < SIDE; i++) UNROLL for (int j = 0; j < SIDE; j++) totals[i][j] = TOTAL(sums[i][j]);
    ROLLED for (int i = 0; i < MIN(SIDE, ROWS - m0); i++)
        ROLLED for (int j = 0; j <= MIN(SIDE - 1, last - n0); j++) STORE(m0 + i, n0 + j, totals[i][j]);
}
#undef TERMS
