// A tile is BM by BN results of one group, over one of SPLIT_K parts of the reduction. That part runs in CHUNKS, whose
// loads are AHEAD chunks before their products, in a ring of STAGES. Tiles go down BAND rows of tiles before they go
// across, so that those which run together share their operands in the cache.
#if USES_WGMMA
TARGET_HOPPER();
local uint4* const stages = scratch + (-(uint)(ulong)scratch & 1023) / 16;
#else
local uint4* const stages = scratch;
#endif
local uint4* const lows = stages + STAGES * STAGE;  // two more stages for the remainders of split factors

const int block = DIV(tile, SPLIT_K), group = DIV(block, TILES_DOWN * TILES_ACROSS);
const int within = MOD(block, TILES_DOWN * TILES_ACROSS), band = DIV(within, BAND * TILES_ACROSS) * BAND;
const int height = TILES_DOWN % BAND ? MIN(BAND, TILES_DOWN - band) : BAND, rest = MOD(within, BAND * TILES_ACROSS);
const int m0 = (band + MOD(rest, height)) * BM, n0 = DIV(rest, height) * BN, first_chunk = MOD(tile, SPLIT_K) * CHUNKS;

#if BLOCK
$Blocks blocks;
#define FETCH_BLOCKS(chunk) $fetch_blocks(args, &blocks, n0, chunk)
#define PUT_BLOCKS(stage) $put_blocks(args, stage, &blocks)
#else
#define FETCH_BLOCKS(chunk)
#define PUT_BLOCKS(stage) (void)0
#endif
#define LOAD_WEIGHTS(stage, chunk) \
    if (!BLOCK || W_ASYNC) $load_W(args, (stage) + BM * PIECES, n0, group, chunk, 0, OVERFLOW)

// Constant weights are on their way before the input is ready.
if (!CONSTANT_WEIGHTS) { AWAIT(); }
PROLOGUE_LOOP for (int c = 0; c < AHEAD; c++) {
    FETCH_BLOCKS(first_chunk + c);
    LOAD_WEIGHTS(stages + c * STAGE, first_chunk + c);
    PUT_BLOCKS(stages + c * STAGE);
}
if (CONSTANT_WEIGHTS) { AWAIT(); }
PROLOGUE_LOOP for (int c = 0; c < AHEAD; c++) {
    $load_X(args, stages + c * STAGE, m0, group, first_chunk + c, padding, OVERFLOW);
    commit_copies();
}

// Tensor cores truncate as they accumulate, so the sums of split factors leave them after every chunk.
T sums[TM][TN * 4], chunk_sums[TM][TN * 4];
EACH_ACCUMULATOR sums[i][j] = chunk_sums[i][j] = 0;
#if SPLIT_FACTORS
#define RUNNING chunk_sums
#else
#define RUNNING sums
#endif
int row_sums[ROUNDS(BM)];  // of the patches, for weights with a zero point
UNROLL for (int r = 0; r < ROUNDS(BM); r++) row_sums[r] = 0;

// Makes this work-item's pieces of a chunk ready for the inner product.
#define ARRIVE(chunk, stage)                                                                         \
    WAIT_FOR_COPIES(AHEAD - 1);                                                                      \
    if (TF32) {                                                                                      \
        $round_X(args, stage, lows + MOD(chunk, 2) * STAGE, true);                                   \
        $round_W(args, stage + BM * PIECES, lows + MOD(chunk, 2) * STAGE + BM * PIECES, false);      \
    }                                                                                                \
    UNROLL for (int r = 0; r < (OFFSET_WEIGHTS ? ROUNDS(BM) : 0); r++) {                             \
        const uint4 a = (stage)[SLOT(r * LINES + DIV(ITEM, PIECES), MOD(ITEM, PIECES))];               \
        const uint ones = 0x01010101;                                                                \
        row_sums[r] = SUM(a.s3, ones, SUM(a.s2, ones, SUM(a.s1, ones, SUM(a.s0, ones, row_sums[r])))); \
    }                                                                                                \
    if (USES_WGMMA) publish_to_tensor_cores();
#define SUM CAT(dot_, X)

ARRIVE(0, stages)
SYNC();
int current = 0, vacant = MOD(AHEAD, STAGES);
ROLLED for (int c = 0; c < CHUNKS; c++) {
    if (USES_WGMMA) $multiply(args, stages + current * STAGE, lows + MOD(c, 2) * STAGE, RUNNING);
    FETCH_BLOCKS(first_chunk + MIN(c + AHEAD, CHUNKS - 1));
    if (c + AHEAD < CHUNKS) {
        $load_X(args, stages + vacant * STAGE, m0, group, first_chunk + c + AHEAD, padding, OVERFLOW);
        LOAD_WEIGHTS(stages + vacant * STAGE, first_chunk + c + AHEAD);
    }
    commit_copies();
    if (!USES_WGMMA) $multiply(args, stages + current * STAGE, lows + MOD(c, 2) * STAGE, RUNNING);
    if (BLOCK && c + AHEAD < CHUNKS) PUT_BLOCKS(stages + vacant * STAGE);
    current = current + 1 == STAGES ? 0 : current + 1;
    vacant = vacant + 1 == STAGES ? 0 : vacant + 1;
    if (c + 1 < CHUNKS) { ARRIVE(c + 1, stages + current * STAGE) }
    $settle(RUNNING, OVERLAPS);
    if (SPLIT_FACTORS) EACH_ACCUMULATOR sums[i][j] += chunk_sums[i][j];
    SYNC();
}
if (OVERLAPS) {
    $settle(sums, false);
    SYNC();
}
#undef RUNNING
#undef ARRIVE
#undef SUM

#if OFFSET_WEIGHTS
UNROLL for (int r = 0; r < ROUNDS(BM); r++) ((local int*)stages)[r * WG + ITEM] = row_sums[r];
SYNC();
UNROLL for (int i = 0; i < TM * 2; i++) {
    int total = 0;
    UNROLL for (int p = 0; p < PIECES; p++)
        total += ((local int*)stages)[(WARP_ROW(i / 2) + i % 2 * 8 + DIV(LANE, 4)) * PIECES + p];
    UNROLL for (int j = 0; j < TN * 2; j++) sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] -= weight_zero * total;
}
SYNC();
#endif

#if SPLIT_K > 1
// Split-K: each part leaves its sums in the workspace, and the last to arrive adds them, always in the same order.
global CAT(T, 4)* const partials = (global CAT(T, 4)*)workspace + block * (SPLIT_K * TM * TN * WG) + ITEM;
UNROLL for (int f = 0; f < TM * TN; f++) {
    const T* const s = sums[f / TN] + f % TN * 4;
    partials[(MOD(tile, SPLIT_K) * TM * TN + f) * WG] = (CAT(T, 4))(s[0], s[1], s[2], s[3]);
}
barrier(CLK_GLOBAL_MEM_FENCE);
if (ITEM == 0) stages[0].x = count_arrival(arrivals + block, SPLIT_K);
barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
if (stages[0].x != SPLIT_K - 1) return;
EACH_ACCUMULATOR sums[i][j] = 0;
REDUCE_LOOP for (int part = 0; part < SPLIT_K; part++) {
    UNROLL for (int f = 0; f < TM * TN; f++) {
        const CAT(T, 4) partial = partials[(part * TM * TN + f) * WG];
        T* const s = sums[f / TN] + f % TN * 4;
        s[0] += partial.s0, s[1] += partial.s1, s[2] += partial.s2, s[3] += partial.s3;
    }
}
SYNC();
#endif
