// The splits of a query take turns with rounds of keys. In a round, each slot of LANES work-items loads four
// neighbouring keys and their values at once, and goes on with an online softmax of its own. The slots meet at the end.
#define SLOTS (WG / LANES)
#define ROUND (4 * SLOTS)
#define ITEM(half_) (((half_) * LANES + lane) * 4)
#define EACH_KEY UNROLL for (int j = 0; j < 4; j++)
#define EACH_HALF(size) UNROLL for (int h = 0; h < 2; h++) if (size == 8 * LANES || ITEM(h) < size)
#define KEY(j) MIN(key + (j), end - 1)
#if ALONG_KEYS == 4
#define FOUR_KEYS(x, row) x(row, MIN(key, (end - 1) & ~3))
#else
#define FOUR_KEYS(x, row) (float4)(x(row, KEY(0)), x(row, KEY(1)), x(row, KEY(2)), x(row, KEY(3)))
#endif

const int row = DIV(tile, SPLITS), split = MOD(tile, SPLITS), head = DIV(row, QUERIES * GROUP);
const int lane = MOD(LID, LANES), slot = DIV(LID, LANES);

#if PREFETCHES
// Which keys are masked is not known yet, so this asks for those of the split's first round, a line at a time.
#define PREFETCH_ROUND(memory, size, HEAD, KEY_STEP, ITEM_STEP)                                         \
    UNROLL for (int i = LID; i < ROUND * CEIL_DIV(size, 32); i += WG) {                                 \
        const int at = ITEM_STEP == 1 ? DIV(i, CEIL_DIV(size, 32)) : DIV(i, size) * 32;                 \
        const int item = ITEM_STEP == 1 ? MOD(i, CEIL_DIV(size, 32)) * 32 : MOD(i, size);               \
        const int key = split * ROUND + at;                                                             \
        if (at < ROUND && key < KEYS) PREFETCH_L2(memory + head * HEAD + key * KEY_STEP + item * ITEM_STEP); \
    }
PREFETCH_ROUND(k_memory, SIZE, K_HEAD, K_KEY, K_ITEM)
PREFETCH_ROUND(v_memory, VALUE_SIZE, V_HEAD, V_KEY, V_ITEM)
#undef PREFETCH_ROUND
#endif
AWAIT();

float4 query[2];
EACH_HALF(SIZE) query[h] = q(row, ITEM(h));
int start = 0, end = CAUSAL ? MOD(row, QUERIES) + KEYS - QUERIES + 1 : KEYS;
#if MASKED
int2 live = (int2)(-KEYS, 0);  // the first key that counts, negated, and the one after the last
OVERLAPPED for (int key = 4 * LID; key < end; key += 4 * WG) {
    const float4 masks = FOUR_KEYS(mask, row);
    const float each[4] = {masks.x, masks.y, masks.z, masks.w};
    EACH_KEY if (key + j < end && !(each[j] <= -1e30f)) live = max(live, (int2)(-key, key + j + 1));
}
ACROSS_GROUP(int2, live, max(a, b))
if (live.y) start = -live.x, end = live.y;
#endif

float top = -FLT_MAX, sum = 0;
float4 totals[2] = {0, 0};
ROLLED for (int first = start + split * ROUND; first < end; first += SPLITS * ROUND) {
#pragma OPENCL FP_CONTRACT ON
    const int key = first + 4 * slot;
    float4 keys[4][2], values[4][2];  // transposed, a vector of `values` has four keys, and else four items
    EACH_KEY EACH_HALF(SIZE) keys[j][h] = k(head * KEYS + KEY(j), ITEM(h));
#if TRANSPOSED
    EACH_KEY EACH_HALF(VALUE_SIZE) values[j][h] = FOUR_KEYS(v, head * VALUE_SIZE + ITEM(h) + j);
#else
    EACH_KEY EACH_HALF(VALUE_SIZE) values[j][h] = v(head * KEYS + KEY(j), ITEM(h));
#endif
#if MASKED
    const float4 masks = FOUR_KEYS(mask, row);
#else
    const float4 masks = 0;
#endif
    float products[4];
    EACH_KEY {
        float4 terms = 0;
        EACH_HALF(SIZE) terms = query[h] * keys[j][h] + terms;
        products[j] = (terms.x + terms.y) + (terms.z + terms.w);
    }
    float4 scores = (float4)(products[0], products[1], products[2], products[3]);
    ACROSS_WARP(LANES, float4, scores, a + b)
    scores = select((float4)-INFINITY, scores * scale + masks, key + (int4)(0, 1, 2, 3) < end);
    const float higher = fmax(top, fmax(fmax(scores.x, scores.y), fmax(scores.z, scores.w)));
    const float shrink = exp(top - higher);
    const float4 w = exp(scores - higher);
    top = higher;
    sum = sum * shrink + ((w.x + w.y) + (w.z + w.w));
    EACH_HALF(VALUE_SIZE) {
        const float4 a = values[0][h], b = values[1][h], c = values[2][h], d = values[3][h];
#if TRANSPOSED
        totals[h] = totals[h] * shrink + (float4)(dot(w, a), dot(w, b), dot(w, c), dot(w, d));
#else
        totals[h] = totals[h] * shrink + (w.x * a + w.y * b + w.z * c + w.w * d);
#endif
    }
}

float highest = top;
ACROSS_GROUP(float, highest, fmax(a, b))
const float shrink = exp(top - highest);
local float4* const shared = (local float4*)scratch + WG / 2;  // [SLOTS][2 * LANES], behind the room for reductions
local float* const sums = (local float*)(shared + 2 * WG);
EACH_HALF(VALUE_SIZE) shared[(2 * slot + h) * LANES + lane] = totals[h] * shrink;
if (lane == 0) sums[slot] = sum * shrink;
SYNC();
if (LID < VALUE_SIZE / 4) {
    float4 total = 0;
    UNROLL for (int other = 0; other < SLOTS; other++) total += shared[2 * other * LANES + LID];
    STORE(tile, 4 * LID, total);
} else if (LID == WG - 1) {
    float total = 0;
    UNROLL for (int other = 0; other < SLOTS; other++) total += sums[other];
    STORE(tile, VALUE_SIZE, (float4)(highest, total, 0, 0));
}
#undef SLOTS
#undef ROUND
#undef ITEM
#undef EACH_KEY
#undef EACH_HALF
#undef KEY
#undef FOUR_KEYS
