// The inner product without tensor cores: each work-item has 2 TM by 2 TN accumulators, and reads whole pieces.
#define DOT CAT(dot_, X)
INLINE void $multiply(const $Args* args, const local uint4* stage, const local uint4* low, T sums[TM][TN * 4]) {
    _Pragma("unroll 2") for (int k = 0; k < PIECES; k++) {
        uint4 b[TN * 2];
        UNROLL for (int j = 0; j < TN * 2; j++)
            b[j] = (stage + BM * PIECES)[SLOT(WARP_COLUMN + j / 2 * 8 + MOD(LANE, 4) * 2 + j % 2, k)];
        UNROLL for (int i = 0; i < TM * 2; i++) {
            const uint4 a = stage[SLOT(WARP_ROW(i / 2) + i % 2 * 8 + DIV(LANE, 4), k)];
            UNROLL for (int j = 0; j < TN * 2; j++) {
                T* const sum = sums[i / 2] + j / 2 * 4 + i % 2 * 2 + j % 2;
                *sum = DOT(a.s3, b[j].s3, DOT(a.s2, b[j].s2, DOT(a.s1, b[j].s1, DOT(a.s0, b[j].s0, *sum))));
            }
        }
    }
}
#undef DOT

INLINE void $settle(T sums[TM][TN * 4], const bool pending) {}
