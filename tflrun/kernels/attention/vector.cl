// Attention on a CPU. A tile is NV vectors of the queries that share a kv head, one query to a lane, so that the online
// softmax needs no sums across lanes. It takes the keys in blocks.
#define ROWS (GROUP * QUERIES)
#define ROW(j, r) (first_row + MIN(m0 + (j) * LANES + (r), ROWS - 1))
const int kv_head = DIV(tile, CEIL_DIV(ROWS, NV * LANES)), m0 = MOD(tile, CEIL_DIV(ROWS, NV * LANES)) * NV * LANES;
const int first_row = kv_head * ROWS;
local FLOATS* const queries = (local FLOATS*)scratch;
local FLOATS* const scores = queries + NV * SIZE;
local FLOATS* const totals = scores + NV * BLOCK;
local float* const keys = (local float*)(totals + NV * PADDED_SIZE);
local float* const values = keys + BLOCK * SIZE;

FLOATS top[NV], sum[NV], shrink[NV];
union {
    CAT(int, LANES) vector;
    int lanes[LANES];
} last_seen[NV];
int seen = CAUSAL ? 0 : KEYS;
ROLLED for (int j = 0; j < NV; j++) {
    PACK_TRANSPOSED(float, queries + j * SIZE, SIZE, QUERY_WIDTH, q(ROW(j, r), c))
    for (int c = 0; c < PADDED_SIZE; c++) totals[j * PADDED_SIZE + c] = 0;
    top[j] = -FLT_MAX, sum[j] = 0;
    for (int r = 0; r < (CAUSAL ? LANES : 0); r++) {
        last_seen[j].lanes[r] = MOD(ROW(j, r), QUERIES) + KEYS - QUERIES;
        seen = MAX(seen, last_seen[j].lanes[r] + 1);
    }
}

ROLLED for (int start = 0; start < seen; start += BLOCK) {
    const int count = MIN(BLOCK, seen - start);
    COPY_BLOCK(keys, k, K_TRANSPOSED, K_WIDTH, SIZE, SIZE)
    COPY_BLOCK(values, v, V_TRANSPOSED, V_WIDTH, VALUE_SIZE, PADDED_SIZE)
#if MASKED
    ROLLED for (int j = 0; j < NV; j++) {
        if (MASK_OF_KEYS)
            for (int c = 0; c < count; c++) scores[j * BLOCK + c] = mask(first_row, start + c);
        else
            PACK_TRANSPOSED(float, scores + j * BLOCK, count, MASK_WIDTH, mask(ROW(j, r), start + c))
    }
#endif
    ROLLED for (int c = 0; c < count; c += MR) $score(queries, keys + AT(K_TRANSPOSED, SIZE, c, 0), scale, scores + c);
    ROLLED for (int j = 0; j < NV; j++) {
        local FLOATS* const weights = scores + j * BLOCK;
        FLOATS higher = top[j], block_sum = 0;
        for (int c = 0; c < count; c++) {
            if (CAUSAL) weights[c] = last_seen[j].vector < start + c ? -INFINITY : weights[c];
            higher = MAX(higher, weights[c]);
        }
        for (int c = 0; c < count; c++) block_sum += weights[c] = CAT(decay, LANES)((weights[c] - higher) * M_LOG2E_F);
        shrink[j] = CAT(decay, LANES)((top[j] - higher) * M_LOG2E_F);
        top[j] = higher, sum[j] = sum[j] * shrink[j] + block_sum;
    }
    ROLLED for (int c = 0; c < VALUE_SIZE; c += MR)
        $accumulate(scores, values + AT(V_TRANSPOSED, PADDED_SIZE, 0, c), count, shrink, totals + c);
}

ROLLED for (int j = 0; j < NV; j++) {
    local FLOATS* const results = totals + j * PADDED_SIZE;
    const FLOATS inverse = 1.0f / sum[j];
    for (int c = 0; c < VALUE_SIZE; c++) results[c] *= inverse;
    ROLLED for (int c = 0; c < VALUE_SIZE; c += LANES)
        STORE_TRANSPOSED(results + c, first_row + m0 + j * LANES, c, ROWS - m0 - j * LANES, VALUE_SIZE - c)
}
#undef AT
#undef COPY_BLOCK
#undef ROW
#undef ROWS
