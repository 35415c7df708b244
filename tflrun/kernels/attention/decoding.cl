// The splits of a query take turns with rounds of keys. In a round, each slot of LANES work-items loads four
// neighbouring keys and their values at once, and goes on with an online softmax of its own. The slots meet at the end.
//
// An EARLY tile reads a cache that this launch does not change before it ends, and has its first round in registers
// before it waits. The span that it goes by may not be written yet, so it looks again afterwards.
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

#if TRANSPOSED
#define LOAD_VALUES EACH_KEY EACH_HALF(VALUE_SIZE) values[j][h] = FOUR_KEYS(v, head * VALUE_SIZE + ITEM(h) + j);
#else
#define LOAD_VALUES EACH_KEY EACH_HALF(VALUE_SIZE) values[j][h] = v(head * KEYS + KEY(j), ITEM(h));
#endif
#define LOAD_ROUND                                                              \
    {                                                                           \
        EACH_KEY EACH_HALF(SIZE) keys[j][h] = k(head * KEYS + KEY(j), ITEM(h)); \
        LOAD_VALUES                                                             \
    }
#if MASKED
#define MASKS FOUR_KEYS(mask, row)
#else
#define MASKS 0
#endif
#if SPANNED
#define SPAN span(0, row)
#else
#define SPAN as_long((float2)(KEYS, CAUSAL ? MOD(row, QUERIES) + KEYS - QUERIES + 1 : KEYS))
#endif
#define BEGIN(given)                                                            \
    {                                                                           \
        const float2 live = fmin(fmax(as_float2(given), 1.0f), (float)KEYS);    \
        first = ((KEYS - (int)live.x) & ~3) + split * ROUND, end = (int)live.y; \
        key = first + 4 * slot;                                                 \
    }
#if PREFETCHES
#define PREFETCH_LINES(memory, size, HEAD, KEY_STEP, ITEM_STEP)                                               \
    UNROLL for (int i = LID; i < ROUND * CEIL_DIV(size, 32); i += WG) {                                       \
        const int at = ITEM_STEP == 1 ? DIV(i, CEIL_DIV(size, 32)) : DIV(i, size) * 32;                       \
        const int item = ITEM_STEP == 1 ? MOD(i, CEIL_DIV(size, 32)) * 32 : MOD(i, size);                     \
        const int next = first + SPLITS * ROUND + at;                                                         \
        if (at < ROUND && next < end) PREFETCH_L2(memory + head * HEAD + next * KEY_STEP + item * ITEM_STEP); \
    }
#define PREFETCH_NEXT_ROUND                                         \
    if (first + SPLITS * ROUND < end) {                             \
        PREFETCH_LINES(k_memory, SIZE, K_HEAD, K_KEY, K_ITEM)       \
        PREFETCH_LINES(v_memory, VALUE_SIZE, V_HEAD, V_KEY, V_ITEM) \
    }
#else
#define PREFETCH_NEXT_ROUND
#endif
#define STAGED 64  // vectors of local memory for each of the query, the new key and its value

const int row = DIV(tile, SPLITS), split = MOD(tile, SPLITS), head = DIV(row, QUERIES * GROUP);
const int lane = MOD(LID, LANES), slot = DIV(LID, LANES);
local float4* const staged = (local float4*)scratch + STAGED_AT;
int first, end, key;
float4 keys[4][2], values[4][2], masks;  // transposed, a vector of `values` has four keys, and else four items

#if EARLY
const long guess = SPAN;
BEGIN(guess)
if (first < end) LOAD_ROUND
PREFETCH_NEXT_ROUND
#endif
AWAIT();
const long actual = SPAN;
#if APPENDS
const int key_at = key_position(0, 0), value_at = value_position(0, 0);
#endif
#if EARLY
masks = MASKS;
#endif
UNROLL for (int i = LID; i < 3 * STAGED; i += WG) {
    const int col = 4 * MOD(i, STAGED);
    if (i < STAGED && col < SIZE) staged[i] = q(row, col);
#if APPENDS
    else if (DIV(i, STAGED) == 1 && col < SIZE) staged[i] = new_key(head, col);
    else if (DIV(i, STAGED) == 2 && col < VALUE_SIZE) staged[i] = new_value(head, col);
#endif
}
#if EARLY
bool loaded = actual == guess;
#else
bool loaded = false;
#endif
BEGIN(actual)
SYNC();

float top = -FLT_MAX, sum = 0;
float4 totals[2] = {0, 0};
ROLLED for (; first < end; first += SPLITS * ROUND, key += SPLITS * ROUND, loaded = false) {
#pragma OPENCL FP_CONTRACT ON
    if (!loaded) {
        LOAD_ROUND
        masks = MASKS;
        PREFETCH_NEXT_ROUND
    }
#if APPENDS
    if (WITHIN(key_at - key, 4)) EACH_KEY EACH_HALF(SIZE)
        if (key + j == key_at) keys[j][h] = staged[STAGED + ITEM(h) / 4];
    if (WITHIN(value_at - key, 4)) EACH_KEY EACH_HALF(VALUE_SIZE) {
#if TRANSPOSED
        const float item = ((local float*)(staged + 2 * STAGED))[ITEM(h) + j];
        values[j][h] = select(values[j][h], (float4)item, key + (int4)(0, 1, 2, 3) == value_at);
#else
        if (key + j == value_at) values[j][h] = staged[2 * STAGED + ITEM(h) / 4];
#endif
    }
#endif
    float products[4];
    EACH_KEY {
        float4 terms = 0;
        EACH_HALF(SIZE) terms = staged[ITEM(h) / 4] * keys[j][h] + terms;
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
