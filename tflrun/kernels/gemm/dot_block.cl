// The dot products of MR rows of patches with LANES rows of weights, four of those at a time. Each accumulator is a
// vector along the reduction. FOLD halves the lanes of two of them into one, so a tree of folds leaves one lane each.
// Integers take the same way: RUN / LANES of their products fit a float exactly.
#define SUMS CAT(T, LANES)
#define FOLD(a, b) (EVENS(SUMS, a, b) + ODDS(SUMS, a, b))
#define WEIGHTS_AT(n, k) (CONVERT(FLOATS, weights(MIN(n, last), k)) - (float)WEIGHT_ZERO)

MICROKERNEL $multiply(const $Args* args, const local float* patches, const local float* panel,
                      const int first, const int last, SUMS totals[MR]) {
#pragma OPENCL FP_CONTRACT ON
    SUMS quads[MR][LANES / 4];
    ROLLED for (int n = 0; n < LANES; n += 4) {
        ROLLED for (int start = 0; start < DEPTH; start += RUN) {
            FLOATS sums[MR][4];
            UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < 4; j++) sums[i][j] = 0;
            ROLLED for (int k = start; k < MIN(start + RUN, DEPTH); k += LANES) {
                FLOATS w[4];
                UNROLL for (int j = 0; j < 4; j++)
                    w[j] = UNPACKS ? *(const local FLOATS*)(panel + (n + j) * DEPTH + k) : WEIGHTS_AT(first + n + j, k);
                UNROLL for (int i = 0; i < MR; i++) {
                    const FLOATS a = *(const local FLOATS*)(patches + i * DEPTH + k);
                    UNROLL for (int j = 0; j < 4; j++) sums[i][j] = a * w[j] + sums[i][j];
                }
            }
            UNROLL for (int i = 0; i < MR; i++) {
                const SUMS low = FOLD(CONVERT(SUMS, sums[i][0]), CONVERT(SUMS, sums[i][1]));
                const SUMS high = FOLD(CONVERT(SUMS, sums[i][2]), CONVERT(SUMS, sums[i][3]));
                quads[i][n / 4] = start ? quads[i][n / 4] + FOLD(low, high) : FOLD(low, high);
            }
        }
    }
    UNROLL for (int i = 0; i < MR; i++) {
        UNROLL for (int left = LANES / 4; left > 1; left /= 2)
            UNROLL for (int j = 0; j < left / 2; j++) quads[i][j] = FOLD(quads[i][2 * j], quads[i][2 * j + 1]);
        totals[i] = quads[i][0];
    }
}
