// The inner product on Hopper: four warps multiply 64 rows straight from local memory, in the background.
// WGMMA(accumulators, a, b, accumulate) is one instruction over 32 bytes of each row.
INLINE void $multiply(const $Args* args, const local uint4* stage, const local uint4* low, T sums[TM][TN * 4]) {
    const int a = DIV(WARP_ROW(0), 64) * 64 * PIECES, b = (BM + WARP_COLUMN) * PIECES;
    EACH_ACCUMULATOR PIN(sums[i][j]);
    __asm__ volatile("wgmma.fence.sync.aligned;" : : : "memory");
    UNROLL for (int term = SPLIT_FACTORS ? 0 : 2; term < 3; term++) {  // the small terms first
        const ulong rows = matrix_descriptor((term == 0 ? low : stage) + a, PIECES);
        const ulong columns = matrix_descriptor((term == 1 ? low : stage) + b, PIECES);
        UNROLL for (int k = 0; k < PIECES; k += 2)
            UNROLL for (int i = 0; i < TM; i++)
                WGMMA(sums[i], rows + i * DOWN * 16 * PIECES + k, columns + k, term + k);
    }
    __asm__ volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

// Waits for the products, except those of the last chunk if they may stay `pending`.
INLINE void $settle(T sums[TM][TN * 4], const bool pending) {
    if (pending) {
        __asm__ volatile("wgmma.wait_group.sync.aligned 1;" : : : "memory");
    } else {
        __asm__ volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
    }
    EACH_ACCUMULATOR PIN(sums[i][j]);
}
