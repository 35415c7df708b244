// MR rows of patches by one panel of NV vectors of weights, accumulated in registers. Integers take the same way: RUN
// of their products fit a float exactly. Inlined, this would have to share the registers with the epilogue.
__attribute__((noinline)) void $multiply(const $Args* args, const local float* patches, const int first_weight,
                                         CAT(T, LANES) totals[MR][NV]) {
#pragma OPENCL FP_CONTRACT ON
    ROLLED for (int start = 0; start < DEPTH; start += RUN) {
        CAT(float, LANES) sums[MR][NV];
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < NV; j++) sums[i][j] = 0;
        ROLLED for (int k = start; k < MIN(start + RUN, DEPTH); k++) {
            CAT(float, LANES) w[NV];
            UNROLL for (int j = 0; j < NV; j++) w[j] = CONVERT(CAT(float, LANES), weights(first_weight + k, j * LANES));
            UNROLL for (int i = 0; i < MR; i++)
                UNROLL for (int j = 0; j < NV; j++) sums[i][j] = (patches + i * DEPTH)[k] * w[j] + sums[i][j];
        }
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < NV; j++) {
            const CAT(T, LANES) sum = CONVERT(CAT(T, LANES), sums[i][j]);
            totals[i][j] = start ? totals[i][j] + sum : sum;
        }
    }
}
