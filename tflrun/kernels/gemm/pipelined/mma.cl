// The inner product on the tensor cores of other NVIDIA cards: each warp loads fragments into registers.
INLINE void $multiply(const $Args* args, const local uint4* stage, const local uint4* low, T sums[TM][TN * 4]) {
    if (SPLIT_FACTORS) EACH_ACCUMULATOR sums[i][j] = 0;
    UNROLL for (int term = SPLIT_FACTORS ? 0 : 2; term < 3; term++) {  // the small terms first
        UNROLL for (int k = 0; k < PIECES; k += 2) {
            uint4 a[TM];
            UNROLL for (int i = 0; i < TM; i++) a[i] = load_matrices(ROW_FRAGMENT(term == 0 ? low : stage, i, k)).s0213;
            UNROLL for (int j = 0; j < TN; j += 2) {
                const uint4 b = load_matrices(COLUMN_FRAGMENTS(term == 1 ? low : stage, j, k));
                UNROLL for (int i = 0; i < TM; i++) UNROLL for (int half_ = 0; half_ < 2; half_++) {
                    T* const s = sums[i] + (j + half_) * 4;
                    const CAT(T, 4) c = CAT(mma_, X)(a[i], half_ ? b.hi : b.lo, (CAT(T, 4))(s[0], s[1], s[2], s[3]));
                    s[0] = c.s0, s[1] = c.s1, s[2] = c.s2, s[3] = c.s3;
                }
            }
        }
    }
}

INLINE void $settle(T sums[TM][TN * 4], const bool pending) {}
