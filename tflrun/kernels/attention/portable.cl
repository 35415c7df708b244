#pragma OPENCL FP_CONTRACT ON
// A tile is BQ queries of one head. It walks along the keys in chunks of BK, with an online softmax: the sums so far
// shrink whenever a query's maximum rises. The keys and then the values of a chunk take turns in one stretch of local
// memory, and each is loaded into registers while the other is in use.
#define DOWN (WG / LANES)
#define BQ (DOWN * TM)
#define BK (LANES * TN)
#define DEPTH (CEIL_DIV(SIZE, 4) * 4)
#define K_ROUNDS CEIL_DIV(BK * DEPTH / KV, WG)
#define V_ROUNDS CEIL_DIV(BK * VALUE_SIZE / V, WG)
#define EACH_QUERY UNROLL for (int i = 0; i < TM; i++)
#define EACH_KEY UNROLL for (int j = 0; j < TN; j++)
#define EACH_VECTOR UNROLL for (int c = 0; c < TV; c++)
#define MINE (i * DOWN + down)
#define QUERY MIN(q0 + MINE, QUERIES - 1)

// The last queries come first, since under a causal mask they take longest.
const int head = MOD(tile, HEADS), q0 = (CEIL_DIV(QUERIES, BQ) - 1 - DIV(tile, HEADS)) * BQ;
const int first_key = DIV(head, GROUP) * KEYS, seen = CAUSAL ? MIN(q0 + BQ, QUERIES) + KEYS - QUERIES : KEYS;
const int lane = MOD(LID, LANES), down = DIV(LID, LANES);
local float* const queries = (local float*)scratch;
local float* const weights = queries + BQ * PITCH;
local float* const partial = weights + BQ * (BK + 4);
local float* const chunk = partial + BQ * LANES;

KF next_keys[K_ROUNDS];
#define LOAD_KEYS(k0)                                                                                      \
    UNROLL for (int r = 0; r < K_ROUNDS; r++) {                                                            \
        const int key = DIV(r * WG + LID, DEPTH / KV), col = MOD(r * WG + LID, DEPTH / KV) * KV;           \
        next_keys[r] = 0;                                                                                  \
        if (key < MIN(BK, seen - (k0)) && col < SIZE) next_keys[r] = k(first_key + (k0) + key, col);       \
    }
LOAD_KEYS(0)
OVERLAPPED for (int item = LID; item < BQ * DEPTH / KV; item += WG) {
    const int query = DIV(item, DEPTH / KV), col = MOD(item, DEPTH / KV) * KV;
    KF loaded = 0;
    if (col < SIZE) loaded = q(head * QUERIES + MIN(q0 + query, QUERIES - 1), col);
    *(local KF*)(queries + query * PITCH + col) = loaded;
}
float top[TM], sum[TM];  // `sum` is over this lane's keys alone
VEC(T) total[TM][TV];
EACH_QUERY {
    top[i] = -FLT_MAX, sum[i] = 0;
    EACH_VECTOR total[i][c] = 0;
}

ROLLED for (int k0 = 0; k0 < seen; k0 += BK) {
    UNROLL for (int r = 0; r < K_ROUNDS; r++) {
        const int key = DIV(r * WG + LID, DEPTH / KV), col = MOD(r * WG + LID, DEPTH / KV) * KV;
        if (key < BK) *(local KF*)(chunk + key * PITCH + col) = next_keys[r];
    }
    VEC(T) next_values[V_ROUNDS];
    UNROLL for (int r = 0; r < V_ROUNDS; r++) {
        const int key = DIV(r * WG + LID, VALUE_SIZE / V), col = MOD(r * WG + LID, VALUE_SIZE / V) * V;
        next_values[r] = 0;
        if (key < MIN(BK, seen - k0)) next_values[r] = v(first_key + k0 + key, col);
    }
    float scores[TM][TN], added[TM][TN];
    EACH_QUERY EACH_KEY {
        scores[i][j] = added[i][j] = 0;
#if MASKED
        added[i][j] = mask(head * QUERIES + QUERY, MIN(k0 + j * LANES + lane, KEYS - 1));
#endif
    }
    SYNC();

    OVERLAPPED for (int d = 0; d < DEPTH; d += 4) {
        float4 b[TN];
        EACH_KEY b[j] = *(local float4*)(chunk + (j * LANES + lane) * PITCH + d);
        EACH_QUERY {
            const float4 a = *(local float4*)(queries + MINE * PITCH + d);
            EACH_KEY scores[i][j] = a.s3 * b[j].s3 + (a.s2 * b[j].s2 + (a.s1 * b[j].s1 + (a.s0 * b[j].s0 + scores[i][j])));
        }
    }
    EACH_QUERY {
        float highest = top[i];
        EACH_KEY {
            const bool visible = k0 + j * LANES + lane < (CAUSAL ? QUERY + KEYS - QUERIES + 1 : KEYS);
            scores[i][j] = visible ? scores[i][j] * scale + added[i][j] : -INFINITY;
            highest = fmax(highest, scores[i][j]);
        }
        partial[MINE * LANES + lane] = highest;
    }
    SYNC();

    UNROLL for (int r = 0; r < V_ROUNDS; r++) {
        const int key = DIV(r * WG + LID, VALUE_SIZE / V), col = MOD(r * WG + LID, VALUE_SIZE / V) * V;
        if (key < BK) *(local VEC(T)*)(chunk + key * V_PITCH + col) = next_values[r];
    }
    LOAD_KEYS(k0 + BK)
    EACH_QUERY {
        float4 tops = top[i];
        UNROLL for (int l = 0; l < LANES; l += 4) tops = fmax(tops, *(local float4*)(partial + MINE * LANES + l));
        const float highest = fmax(fmax(tops.s0, tops.s1), fmax(tops.s2, tops.s3)), shrink = exp(top[i] - highest);
        top[i] = highest, sum[i] *= shrink;
        EACH_VECTOR total[i][c] *= shrink;
        EACH_KEY sum[i] += weights[MINE * (BK + 4) + j * LANES + lane] = exp(scores[i][j] - highest);
    }
    SYNC();

    OVERLAPPED for (int key = 0; key < BK; key += 4) {
        float4 w[TM];
        EACH_QUERY w[i] = *(local float4*)(weights + MINE * (BK + 4) + key);
        EACH_VECTOR {
            const local float* const first = chunk + key * V_PITCH + MIN((c * LANES + lane) * V, VALUE_SIZE - V);
            VEC(T) b[4];
            UNROLL for (int r = 0; r < 4; r++) b[r] = *(const local VEC(T)*)(first + r * V_PITCH);
            EACH_QUERY total[i][c] = w[i].s3 * b[3] + (w[i].s2 * b[2] + (w[i].s1 * b[1] + (w[i].s0 * b[0] + total[i][c])));
        }
    }
    SYNC();
}

EACH_QUERY partial[MINE * LANES + lane] = sum[i];
SYNC();
EACH_QUERY {
    float4 sums = 0;
    UNROLL for (int l = 0; l < LANES; l += 4) sums += *(local float4*)(partial + MINE * LANES + l);
    const float factor = divide(1, sums.s0 + sums.s1 + (sums.s2 + sums.s3));
    EACH_VECTOR {
        const int col = (c * LANES + lane) * V;
        if (q0 + MINE < QUERIES && col < VALUE_SIZE) STORE(head * QUERIES + q0 + MINE, col, total[i][c] * factor);
    }
}
#undef DOWN
#undef BQ
#undef BK
#undef DEPTH
#undef K_ROUNDS
#undef V_ROUNDS
#undef EACH_QUERY
#undef EACH_KEY
#undef EACH_VECTOR
#undef MINE
#undef QUERY
#undef LOAD_KEYS
