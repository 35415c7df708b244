// The weights' loader and the inner product for bytes with a scale for each BLOCK of the reduction. Every 32 bytes are
// summed in integers and then scaled. A stage has their scales behind its weights: BN floats for each.
#define K_STEPS (PIECES / 2)
#define SCALES(stage) ((stage) + (BM + BN) * PIECES)
#define SCALE_PAIR(stage, k, j) \
    ((const local float2*)SCALES(stage))[((k) / 2 * BN + WARP_COLUMN + (j) * 8) / 2 + MOD(LANE, 4)]

// What passes through registers. The main loop fetches it before a chunk's products, and puts it in its stage after.
typedef struct {
    float factors[CEIL_DIV(BN * K_STEPS, WG)];
#if !W_ASYNC
    W_PIECE pieces[ROUNDS(BN)];
#endif
} $Blocks;

INLINE void $fetch_blocks(const $Args* args, $Blocks* blocks, const int first, const int chunk) {
    UNROLL for (int r = 0; r < CEIL_DIV(BN * K_STEPS, WG); r++) {
        const int line = DIV(r * WG + ITEM, K_STEPS), k = (chunk * K_STEPS + MOD(ITEM, K_STEPS)) * 32;
        blocks->factors[r] = scales(MIN(first + line, OUTPUTS - 1), DIV(MIN(k, DEPTH - 1), BLOCK));
    }
#if !W_ASYNC
    $fetch_W(args, blocks->pieces, first, 0, chunk, 0);
#endif
}

INLINE void $put_blocks(const $Args* args, local uint4* stage, const $Blocks* blocks) {
#if !W_ASYNC
    $put_W(args, stage + BM * PIECES, blocks->pieces, 0);
#endif
    UNROLL for (int r = 0; r < CEIL_DIV(BN * K_STEPS, WG); r++) {
        const int line = DIV(r * WG + ITEM, K_STEPS);
        if (BN * K_STEPS % WG == 0 || line < BN)
            ((local float*)SCALES(stage))[MOD(ITEM, K_STEPS) * BN + line] = blocks->factors[r];
    }
}

#if USES_MMA
// An integer under 2^22 that is added to the bits of this float is added to its value, which spares a slow conversion.
#define MAGIC 12582912.0f
INLINE void $multiply(const $Args* args, const local uint4* stage, const local uint4* low, T sums[TM][TN * 4]) {
    UNROLL for (int k = 0; k < PIECES; k += 2) {
        uint4 a[TM];
        UNROLL for (int i = 0; i < TM; i++) a[i] = load_matrices(ROW_FRAGMENT(stage, i, k)).s0213;
        UNROLL for (int j = 0; j < TN; j += 2) {
            const uint4 b = load_matrices(COLUMN_FRAGMENTS(stage, j, k));
            UNROLL for (int half_ = 0; half_ < 2; half_++) {
                const float2 scale = SCALE_PAIR(stage, k, j + half_);
                UNROLL for (int i = 0; i < TM; i++) {
                    const float4 c = as_float4(CAT(mma_, X)(a[i], half_ ? b.hi : b.lo, (int4)as_int(MAGIC))) - MAGIC;
                    T* const s = sums[i] + (j + half_) * 4;
                    s[0] = fma(c.s0, scale.x, s[0]), s[1] = fma(c.s1, scale.y, s[1]);
                    s[2] = fma(c.s2, scale.x, s[2]), s[3] = fma(c.s3, scale.y, s[3]);
                }
            }
        }
    }
}
#else
INLINE int $dot_piece(const uint4 a, const uint4 b, const int sum) {
    return CAT(dot_, X)(a.s3, b.s3, CAT(dot_, X)(a.s2, b.s2, CAT(dot_, X)(a.s1, b.s1, CAT(dot_, X)(a.s0, b.s0, sum))));
}

INLINE void $multiply(const $Args* args, const local uint4* stage, const local uint4* low, T sums[TM][TN * 4]) {
    const local uint4* const weights_ = stage + BM * PIECES;
    ROLLED for (int k = 0; k < PIECES; k += 2) {
        uint4 a[TM * 2][2];
        UNROLL for (int i = 0; i < TM * 2; i++) UNROLL for (int p = 0; p < 2; p++)
            a[i][p] = stage[SLOT(WARP_ROW(i / 2) + i % 2 * 8 + DIV(LANE, 4), k + p)];
        UNROLL for (int j = 0; j < TN * 2; j++) {
            const int line = WARP_COLUMN + j / 2 * 8 + MOD(LANE, 4) * 2 + j % 2;
            const uint4 front = weights_[SLOT(line, k)], back = weights_[SLOT(line, k + 1)];
            const float2 pair = SCALE_PAIR(stage, k, j / 2);
            UNROLL for (int i = 0; i < TM * 2; i++) {
#pragma OPENCL FP_CONTRACT ON
                const float whole = $dot_piece(a[i][1], back, $dot_piece(a[i][0], front, 0));
                sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] += whole * (j % 2 ? pair.y : pair.x);
            }
        }
    }
}
#endif

INLINE void $settle(T sums[TM][TN * 4], const bool pending) {}
