// The two products of attention, each for MR scalars and NV vectors of queries. Inlined, they would compete for registers.

// Scores of MR keys, the last of which repeats. With a mask, `scores` holds that already.
__attribute__((noinline)) void $score(const $Args* args, const local FLOATS* queries, const int first_key,
                                      const int last_key, const float scale, local FLOATS* scores) {
#pragma OPENCL FP_CONTRACT ON
    OUTER_PRODUCTS(FLOATS, MULTIPLY_ADD, NV, SIZE, queries[j * SIZE + d], k(MIN(first_key + i, last_key), d))
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < NV; j++) {
        const FLOATS scaled = sums[i][j] * scale;
        scores[j * BLOCK + i] = MASKED ? scaled + scores[j * BLOCK + i] : scaled;
    }
}

// Shrinks MR columns of the result, and adds the weighted values of `count` keys.
__attribute__((noinline)) void $accumulate(const $Args* args, const local FLOATS* weights, const int first_key,
                                           const int count, const int column, const FLOATS* shrink, local FLOATS* totals) {
#pragma OPENCL FP_CONTRACT ON
    OUTER_PRODUCTS(FLOATS, MULTIPLY_ADD, NV, count, weights[j * BLOCK + d],
                   v(first_key + d, VALUE_SIZE % MR ? MIN(column + i, VALUE_SIZE - 1) : column + i))
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < NV; j++)
        totals[j * PADDED_SIZE + i] = totals[j * PADDED_SIZE + i] * shrink[j] + sums[i][j];
}
