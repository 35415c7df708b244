// The two products of attention, each for MR scalars and NV vectors of queries. A block of keys or values is copied
// to local memory in the order in which it lies in global memory: by keys, or if it is transposed by columns.
#define AT(transposed, pitch, key, column) ((transposed) ? (column) * BLOCK + (key) : (key) * (pitch) + (column))
#define COPY_BLOCK(block, load, transposed, width, columns, pitch)                                  \
    ROLLED for (int r = 0; r < ((transposed) ? columns : count); r++)                               \
        for (int c = 0; c < ((transposed) ? count : columns); c += width)                           \
            STORE_ANYWHERE(width, (transposed) ? load(kv_head * columns + r, start + c) : load(kv_head * KEYS + start + r, c), \
                           block + r * ((transposed) ? BLOCK : pitch) + c);

// The scores of MR keys. With a mask, `scores` holds that already.
MICROKERNEL $score(const local FLOATS* queries, const local float* keys, const float scale, local FLOATS* scores) {
#pragma OPENCL FP_CONTRACT ON
    OUTER_PRODUCTS(FLOATS, MULTIPLY_ADD, NV, SIZE, (queries + j * SIZE)[d],
                   (keys + AT(K_TRANSPOSED, SIZE, i, 0))[AT(K_TRANSPOSED, SIZE, 0, d)], )
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < NV; j++) {
        const FLOATS scaled = sums[i][j] * scale;
        scores[j * BLOCK + i] = MASKED ? scaled + scores[j * BLOCK + i] : scaled;
    }
}

// Shrinks MR columns of the result, and adds the weighted values of `count` keys.
MICROKERNEL $accumulate(const local FLOATS* weights, const local float* values, const int count, const FLOATS* shrink,
                        local FLOATS* totals) {
#pragma OPENCL FP_CONTRACT ON
    OUTER_PRODUCTS(FLOATS, MULTIPLY_ADD, NV, count, (weights + j * BLOCK)[d],
                   (values + AT(V_TRANSPOSED, PADDED_SIZE, 0, i))[AT(V_TRANSPOSED, PADDED_SIZE, d, 0)], )
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < NV; j++)
        totals[j * PADDED_SIZE + i] = totals[j * PADDED_SIZE + i] * shrink[j] + sums[i][j];
}
