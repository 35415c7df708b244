// A tile is BM pixels by BN output channels of one group. The reduction runs in chunks of BK words, each word one float
// or four bytes. Patches and weights of a chunk go to local memory; the work-group is divided SPLIT ways along the
// reduction (split-K), and each slice into DOWN by ACROSS workers: warps on tensor cores, else work-items. The
// slices' accumulators are added in local memory, from where the tile is stored in whole vectors.
#define PER_WORD (4 / (int)sizeof(X))
#define X_PER_ROW (BK * PER_WORD / XV)
#define W_ROUNDS CEIL_DIV(BN * BK / 4, WG)
#define OUT_ROUNDS CEIL_DIV(BM * BN / V, WG)

const int n0 = MOD(tile, CEIL_DIV(OUTPUTS, BN)) * BN, group = MOD(DIV(tile, CEIL_DIV(OUTPUTS, BN)), GROUPS);
const int m0 = DIV(tile, CEIL_DIV(OUTPUTS, BN) * GROUPS) * BM;
local uint* const patches = (local uint*)scratch;
local uint* const filters = patches + BM * PITCH;
local T* const partial = (local T*)scratch;

const int worker = MMA ? DIV(LID, 32) : LID;
const int across = MOD(worker, ACROSS), down = MOD(DIV(worker, ACROSS), DOWN), part = DIV(worker, ACROSS * DOWN);
#if MMA
CAT(T, 4) sums[TM][TN], row_sums[TM];
#else
T sums[TM][TN], row_sums[TM];
#endif
UNROLL for (int i = 0; i < TM; i++) {
    row_sums[i] = 0;
    UNROLL for (int j = 0; j < TN; j++) sums[i][j] = 0;
}

// The weights of a chunk are loaded one chunk ahead, and constant ones before the input is ready.
// float16 weights are widened only on their way to local memory, so that nothing waits for the load before.
#if HALF_WEIGHTS
#define LOADED uint2
#define WIDE(loaded) as_uint4(half_to_float4(as_ushort4(loaded)))
#else
#define LOADED uint4
#define WIDE(loaded) loaded
#endif
LOADED ahead[W_ROUNDS];
#define LOAD_WEIGHTS(chunk)                                                                            \
    UNROLL for (int r = 0; r < W_ROUNDS; r++) {                                                        \
        const int n = n0 + DIV(r * WG + LID, BK / 4), k = (chunk) * BK + MOD(r * WG + LID, BK / 4) * 4; \
        ahead[r] = 0;                                                                                  \
        if (n < MIN(n0 + BN, OUTPUTS) && k < ROW_WORDS) ahead[r] = AS(LOADED, weights(group * OUTPUTS + n, k)); \
    }
if (!CONSTANT_WEIGHTS) { AWAIT(); }
LOAD_WEIGHTS(0)
OPERANDS operands[EARLY ? OUT_ROUNDS : 1];

ROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) {
    UNROLL for (int r = 0; r < W_ROUNDS; r++) {
        const int n = DIV(r * WG + LID, BK / 4), k = MOD(r * WG + LID, BK / 4) * 4;
        if (n < BN) *(local uint4*)(filters + n * PITCH + k) = WIDE(ahead[r]);
    }
    if (chunk + 1 < CHUNKS) LOAD_WEIGHTS(chunk + 1)
    if (chunk == 0) {
        if (CONSTANT_WEIGHTS) { AWAIT(); }
        UNROLL for (int r = 0; r < (EARLY ? OUT_ROUNDS : 0); r++) {
            const int m = m0 + DIV(r * WG + LID, BN / V), n = n0 + MOD(r * WG + LID, BN / V) * V;
            FETCH(MIN(m, ROWS - 1), group * OUTPUTS + MIN(n, OUTPUTS - V), operands + r);
        }
    }
    ROLLED for (int first = LID; first < BM * X_PER_ROW; first += X_BATCH * WG) {
        XW pieces[X_BATCH];
        UNROLL for (int r = 0; r < X_BATCH; r++) {
            const int m = DIV(first + r * WG, X_PER_ROW);
            const int k = chunk * BK * PER_WORD + MOD(first + r * WG, X_PER_ROW) * XV;
            const int t = TAPS == 1 ? 0 : DIV(k, CHANNELS);
            const bool wanted = m < MIN(BM, ROWS - m0) && k < DEPTH;
            pieces[r] = wanted ? (XW)padding : (XW)0;
            if (wanted && TAP_INSIDE(m0 + m, t))
                pieces[r] = AS(XW, x(TAP_ROW(m0 + m, t), group * CHANNELS + k - t * CHANNELS));
        }
        UNROLL for (int r = 0; r < X_BATCH; r++) {
            const int m = DIV(first + r * WG, X_PER_ROW);
            if (m < BM) ((local XW*)(patches + m * PITCH))[MOD(first + r * WG, X_PER_ROW)] = pieces[r];
        }
    }
    SYNC();
    if (part < SPLIT) {
#if MMA
        K_LOOP for (int step = 0; step < CEIL_DIV(BK, SPLIT * 8); step++) {
            const int k = (step * SPLIT + part) * 8;
            if (BK % (SPLIT * 8) && k >= BK) break;
            ColumnFragment b[TN];
            UNROLL for (int j = 0; j < TN; j++) b[j] = load_columns(filters + (across * TN + j) * 8 * PITCH + k, PITCH);
            UNROLL for (int i = 0; i < TM; i++) {
                const RowFragment a = load_rows(patches + (down * TM + i) * 16 * PITCH + k, PITCH);
                UNROLL for (int j = 0; j < TN; j++) sums[i][j] = CAT(mma_, X)(a, b[j], sums[i][j]);
                if (OFFSET_WEIGHTS) row_sums[i] = CAT(mma_, X)(a, columns_of_ones(), row_sums[i]);
            }
        }
#else
        K_LOOP for (int step = 0; step < CEIL_DIV(BK, SPLIT * 4); step++) {
            const int k = (step * SPLIT + part) * 4;
            if (BK % (SPLIT * 4) && k >= BK) break;
            uint4 b[TN];
            UNROLL for (int j = 0; j < TN; j++) b[j] = *(local uint4*)(filters + (j * ACROSS + across) * PITCH + k);
#define DOT CAT(dot_, X)
#define DOT4(a, b, sum) DOT(a.s3, b.s3, DOT(a.s2, b.s2, DOT(a.s1, b.s1, DOT(a.s0, b.s0, sum))))
            UNROLL for (int i = 0; i < TM; i++) {
                const uint4 a = *(local uint4*)(patches + (i * DOWN + down) * PITCH + k), ones = 0x01010101;
                UNROLL for (int j = 0; j < TN; j++) sums[i][j] = DOT4(a, b[j], sums[i][j]);
                if (OFFSET_WEIGHTS) row_sums[i] = DOT4(a, ones, row_sums[i]);
            }
#undef DOT
#undef DOT4
        }
#endif
    }
    SYNC();
}

if (part < SPLIT) {
    UNROLL for (int i = 0; i < TM; i++) UNROLL for (int j = 0; j < TN; j++) {
        if (OFFSET_WEIGHTS) sums[i][j] -= weight_zero * row_sums[i];
#if MMA
        const int m = (down * TM + i) * 16 + (LID & 31) / 4, n = (across * TN + j) * 8 + (LID & 3) * 2;
        *(local CAT(T, 2)*)(partial + (part * BM + m) * OUT_PITCH + n) = sums[i][j].lo;
        *(local CAT(T, 2)*)(partial + (part * BM + m + 8) * OUT_PITCH + n) = sums[i][j].hi;
#else
        partial[(part * BM + i * DOWN + down) * OUT_PITCH + j * ACROSS + across] = sums[i][j];
#endif
    }
}
SYNC();
OUT_LOOP for (int r = 0; r < OUT_ROUNDS; r++) {
    const int m = DIV(r * WG + LID, BN / V), n = MOD(r * WG + LID, BN / V) * V;
    if (m >= MIN(BM, ROWS - m0) || n0 + n >= OUTPUTS) continue;
    const int row = m0 + m, col = group * OUTPUTS + n0 + n;
    if (!EARLY) FETCH(row, col, operands);
    VEC(T) sum = *(local VEC(T)*)(partial + m * OUT_PITCH + n);
    UNROLL for (int p = 1; p < SPLIT; p++) sum += *(local VEC(T)*)(partial + (p * BM + m) * OUT_PITCH + n);
    FINISH(row, col, operands + (EARLY ? r : 0), sum);
}
#undef PER_WORD
#undef X_PER_ROW
#undef W_ROUNDS
#undef OUT_ROUNDS
#undef LOAD_WEIGHTS
#undef LOADED
#undef WIDE
