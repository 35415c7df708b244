// A tile is QUERY_WARPS * 16 queries of one head. Blocks of keys and values pass through two stages of local memory.
// Each warp takes 16 queries and WARP_KEYS keys of every block, with an online softmax of its own; at the end, the
// warps that share queries merge their results. Lane l holds queries l / 4 and l / 4 + 8 of its warp.
#define BLOCK (WARP_KEYS * 8 / QUERY_WARPS)
#define STAGE (BLOCK * (k_PIECES + 1 + v_PIECES + 1))
#define LANE MOD(LID, 32)
#define WEIGHT(difference) fast_exp2((difference) * slope)

const int head = DIV(tile, CEIL_DIV(QUERIES, q_ROWS)), q0 = MOD(tile, CEIL_DIV(QUERIES, q_ROWS)) * q_ROWS;
const int warp = DIV(LID, 32), first_query = q0 + MOD(warp, QUERY_WARPS) * 16, kv_row = DIV(head, GROUP) * KEYS;
#if SPANNED
float2 live = 0;
UNROLL for (int i = 0; i < q_ROWS; i += 32)
    live = fmax(live, as_float2(span(head, MIN(q0 + MIN(i + LANE, q_ROWS - 1), QUERIES - 1))));
UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
    live = fmax(live, (float2)(exchange(live.x, lanes), exchange(live.y, lanes)));
const int first_block = DIV(KEYS - (int)live.x, BLOCK), blocks = CEIL_DIV((int)live.y, BLOCK);
#else
const int first_block = 0, blocks = CEIL_DIV(CAUSAL ? MIN(q0 + q_ROWS, QUERIES) + KEYS - QUERIES : KEYS, BLOCK);
#endif
const float slope = (SCALES_FIRST ? 1 : scale) * 1.44269504f;
local uint4* const stages = scratch + q_ROWS * (q_PIECES + 1);
const local uint4* const own_queries = scratch + (first_query - q0 + MOD(LANE, 16)) * (q_PIECES + 1) + DIV(LANE, 16);

float4 totals[VALUE_FRAGMENTS];
UNROLL for (int j = 0; j < VALUE_FRAGMENTS; j++) totals[j] = 0;
float2 top = -FLT_MAX, sum = 0;

$load_q(args, scratch, head * QUERIES, q0);
$load_k(args, stages + MOD(first_block, 2) * STAGE, kv_row, first_block * BLOCK);
$load_v(args, stages + MOD(first_block, 2) * STAGE + BLOCK * (k_PIECES + 1), kv_row, first_block * BLOCK);
ROLLED for (int block = first_block; block < blocks; block++) {
    commit_copies();
    WAIT_FOR_COPIES(0);
    SYNC();
    if (block + 1 < blocks) {
        local uint4* const next = stages + MOD(block + 1, 2) * STAGE;
        $load_k(args, next, kv_row, (block + 1) * BLOCK);
        $load_v(args, next + BLOCK * (k_PIECES + 1), kv_row, (block + 1) * BLOCK);
    }
    const int own = DIV(warp, QUERY_WARPS) * WARP_KEYS, first_key = block * BLOCK + own;
    const int seen = CAUSAL ? first_query + KEYS - QUERIES + 1 : KEYS;  // by the warp's first query
    if (first_query >= QUERIES || first_key >= MIN(seen + 15, KEYS)) continue;
    const local uint4* const keys = stages + MOD(block, 2) * STAGE + own * (k_PIECES + 1);
    const local uint4* const values = stages + MOD(block, 2) * STAGE + BLOCK * (k_PIECES + 1) + own * (v_PIECES + 1);

    float4 scores[WARP_KEYS / 8], small[WARP_KEYS / 8];
    UNROLL for (int j = 0; j < WARP_KEYS / 8; j++) scores[j] = small[j] = 0;
    UNROLL for (int piece = 0; piece < q_PIECES; piece += 2) {
        const uint4 a = load_matrices(own_queries + piece).s0213;
        UNROLL for (int j = 0; j < WARP_KEYS / 8; j += 2) {
            const int line = j * 8 + DIV(LANE, 16) * 8 + MOD(LANE, 8);
            const uint4 b = load_matrices(keys + line * (k_PIECES + 1) + piece + MOD(DIV(LANE, 8), 2));
            $product(a, b.lo, scores + j, small + j);
            $product(a, b.hi, scores + j + 1, small + j + 1);
        }
    }

    UNROLL for (int j = 0; j < WARP_KEYS / 8; j++) {
        if (SPLIT_FACTORS) scores[j] += small[j];
        if (SCALES_FIRST) scores[j] *= scale;
#if MASKED
        const int key = first_key + j * 8 + MOD(LANE, 4) * 2, query = first_query + DIV(LANE, 4);
        scores[j] += (float4)($mask_pair(args, head, query, key), $mask_pair(args, head, query + 8, key));
#endif
    }
    if (first_key + WARP_KEYS > MIN(seen, KEYS)) {
        const int2 limit = min(CAUSAL ? seen + DIV(LANE, 4) + (int2)(0, 8) : (int2)KEYS, (int2)KEYS);
        UNROLL for (int j = 0; j < WARP_KEYS / 8; j++) {
            const int4 key = first_key + j * 8 + MOD(LANE, 4) * 2 + (int4)(0, 1, 0, 1);
            scores[j] = key < limit.xxyy ? scores[j] : (float4)-INFINITY;
        }
    }
    float2 higher = top;
    UNROLL for (int j = 0; j < WARP_KEYS / 8; j++) higher = fmax(higher, fmax(scores[j].even, scores[j].odd));
    UNROLL for (int lanes = 1; lanes < 4; lanes *= 2)
        higher = fmax(higher, (float2)(exchange(higher.x, lanes), exchange(higher.y, lanes)));
    const float2 shrink = (float2)(WEIGHT(top.x - higher.x), WEIGHT(top.y - higher.y));
    top = higher, sum *= shrink;
    UNROLL for (int j = 0; j < WARP_KEYS / 8; j++) {
        const float4 below = scores[j] - top.xxyy;
        scores[j] = (float4)(WEIGHT(below.x), WEIGHT(below.y), WEIGHT(below.z), WEIGHT(below.w));
        sum += scores[j].even + scores[j].odd;
    }

#if HALF
    UNROLL for (int j = 0; j < VALUE_FRAGMENTS; j++) totals[j] *= shrink.xxyy;
    UNROLL for (int i = 0; i < WARP_KEYS / 8; i += 2) {
        const float4 near = scores[i], far = scores[i + 1];
        const uint4 a = (uint4)(pack_halves(near.lo), pack_halves(far.lo), pack_halves(near.hi), pack_halves(far.hi));
        UNROLL for (int j = 0; j < VALUE_FRAGMENTS; j += 2) {
            const uint4 b = load_transposed(values + (i * 8 + MOD(LANE, 16)) * (v_PIECES + 1) + j + DIV(LANE, 16));
            totals[j] = mma_ushort(a, b.lo, totals[j]);
            totals[j + 1] = mma_ushort(a, b.hi, totals[j + 1]);
        }
    }
#else
    // A lane holds the weights of two neighbouring keys, so it reads the values of those. Tensor cores truncate as
    // they accumulate, so each block's sums start from zero.
    const local uint* const words = (const local uint*)(values + MOD(LANE, 4) * 2 * (v_PIECES + 1)) + DIV(LANE, 4);
    UNROLL for (int j = 0; j < VALUE_FRAGMENTS; j++) {
        float4 large = 0, rest = 0;
        UNROLL for (int i = 0; i < WARP_KEYS / 8; i++) {
            const local uint* const pair = words + i * 32 * (v_PIECES + 1) + j * 8;
            $product(as_uint4(scores[i]), (uint2)(pair[0], pair[4 * (v_PIECES + 1)]), &large, &rest);
        }
        totals[j] = fma(totals[j], shrink.xxyy, SPLIT_FACTORS ? large + rest : large);
    }
#endif
}

#define PITCH (VALUE_FRAGMENTS * 8 + 8)
local float* const partials = (local float*)scratch;  // a row for each query of each warp: totals, top and sum
UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) sum += (float2)(exchange(sum.x, lanes), exchange(sum.y, lanes));
SYNC();
UNROLL for (int i = 0; i < 2; i++) {
    local float2* const line = (local float2*)(partials + (warp * 16 + i * 8 + DIV(LANE, 4)) * PITCH) + MOD(LANE, 4);
    UNROLL for (int j = 0; j < VALUE_FRAGMENTS; j++) line[j * 4] = i ? totals[j].hi : totals[j].lo;
    line[VALUE_FRAGMENTS * 4] = i ? (float2)(top.y, sum.y) : (float2)(top.x, sum.x);
}
SYNC();
ROLLED for (int i = LID; i < MIN(q_ROWS, QUERIES - q0) * (VALUE_SIZE / V); i += WG) {
    const int query = DIV(i, VALUE_SIZE / V), col = MOD(i, VALUE_SIZE / V) * V;
    const local float* const line = partials + query * PITCH;
    float highest = -FLT_MAX, divisor = 0;
    UNROLL for (int w = 0; w < 8; w += QUERY_WARPS) highest = fmax(highest, line[w * 16 * PITCH + PITCH - 8]);
    VEC(T) total = 0;
    UNROLL for (int w = 0; w < 8; w += QUERY_WARPS) {
        const float share = WEIGHT(line[w * 16 * PITCH + PITCH - 8] - highest);
        divisor += share * line[w * 16 * PITCH + PITCH - 7];
        total += share * *(const local VEC(T)*)(line + w * 16 * PITCH + col);
    }
    STORE(head * QUERIES + q0 + query, col, total * (1 / divisor));
}
