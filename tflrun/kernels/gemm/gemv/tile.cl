// In each pass, LANES work-items load one row of weights whole. Before the tile waits for its input, which every tile
// prepares for itself, it has HELD passes in registers and the next ones on their way to the L2 cache. Behind its last
// pass come the first ones of the tile that follows it on this slot, or else its share of the weights of later steps.
// Work-items leave their sums in local memory, and meet only once, when one of them adds up each result.
#define HELD (1 + IN_FLIGHT)
#define LOADS CEIL_DIV(VECTORS, LANES)
#define SPAN (WG / LANES / MATRICES)
#define VECTOR(i) ((i) * LANES + lane)
#define EACH_LOAD UNROLL for (int i = 0; i < LOADS; i++)
#define IN_ROW(i) (((i) + 1) * LANES <= VECTORS || VECTOR(i) < VECTORS)
#define UNIT(pass) MIN((tile * PASSES + (pass)) * SPAN + DIV(LID, LANES * MATRICES), UNITS - 1)
#if MATRICES == 2
#define OWN(name) (DIV(LID, LANES) & 1 ? other_##name : name)
#else
#define OWN(name) name
#endif
#define WEIGHTS(pass) ((const global uint4*)OWN(weights) + UNIT(pass) * VECTORS)
#if HALF_SCALES
#define WIDEN(scale) half_to_float(scale)
#else
#define WIDEN(scale) (scale)
#endif
#if BLOCK
#define BLOCK_SCALE(pass, i) OWN(scales)[UNIT(pass) * (DEPTH / BLOCK) + DIV(VECTOR(i), BLOCK * BITS / 128)]
#define PREFETCH_SCALES(name) prefetch_range(name + first * (DEPTH / BLOCK), count * (DEPTH / BLOCK) * sizeof *name);
#else
#define BLOCK_SCALE(pass, i) 0
#define PREFETCH_SCALES(name)
#endif
#define LOAD_PASS(pass, slot)                                                                               \
    EACH_LOAD {                                                                                             \
        raw[slot][i] = 0, raw_scales[slot][i] = 0;                                                          \
        if (IN_ROW(i)) raw[slot][i] = WEIGHTS(pass)[VECTOR(i)], raw_scales[slot][i] = BLOCK_SCALE(pass, i); \
    }
#define PREPARE_PASS(slot) EACH_LOAD $prepare(raw[slot][i], BLOCK ? WIDEN(raw_scales[slot][i]) : 0, w + i);
#define PREFETCH_MATRIX(prefix)                                                                   \
    prefetch_range((const global uint4*)prefix##weights + first * VECTORS, count * VECTORS * 16); \
    PREFETCH_SCALES(prefix##scales)
#if MATRICES == 2
#define PREFETCH_MATRICES PREFETCH_MATRIX() PREFETCH_MATRIX(other_)
#else
#define PREFETCH_MATRICES PREFETCH_MATRIX()
#endif
#if UPCOMING
#define PREFETCH_SHARE(i) prefetch_range(upcoming##i + tile * share##i, MIN(share##i, length##i - tile * share##i));
#else
#define PREFETCH_SHARE(i)
#endif
#define PREFETCH_PASS(pass)                                                                                 \
    {                                                                                                       \
        const int first = ((tile + DIV(pass, PASSES) * SLOTS) * PASSES + MOD(pass, PASSES)) * SPAN;         \
        const int count = MIN(SPAN, UNITS - first);                                                         \
        if (((pass) < PASSES || (TILES > SLOTS && (pass) < 2 * PASSES)) && count > 0) { PREFETCH_MATRICES } \
        if ((pass) == MAX(PASSES, HELD)) { PREFETCH_SHARE(0) PREFETCH_SHARE(1) PREFETCH_SHARE(2) }          \
    }

local uint4* const planes = scratch + SUMS_VECTORS;
local float2* const ranges = (local float2*)(planes + ROWS * PLANES * VECTORS);
const int lane = MOD(LID, LANES);
const int row = MIN(DIV(LID, PASSES * SPAN), ROWS - 1), unit = tile * PASSES * SPAN + MOD(LID, PASSES * SPAN);
const bool stores = LID < ROWS * PASSES * SPAN && unit < UNITS;

uint4 raw[IN_FLIGHT][LOADS];
#if HALF_SCALES
ushort raw_scales[IN_FLIGHT][LOADS];
#else
float raw_scales[IN_FLIGHT][LOADS];
#endif
$Weights w[LOADS];
LOAD_PASS(0, 0)
float factors[2] = {1, 1};
#if BITS <= 8 && !BLOCK
if (stores) factors[0] = WIDEN(scales[unit]);
#if MATRICES == 2
if (stores) factors[1] = WIDEN(other_scales[unit]);
#endif
#endif
#if NORMALIZES
float4 gains[PIECES];
EACH_PIECE gains[i] = gain(0, 4 * MIN(PIECE(i), DEPTH / 4 - 1));
#endif
PREPARE_PASS(0)
UNROLL for (int pass = 1; pass < MIN(PASSES, HELD); pass++) LOAD_PASS(pass, pass - 1)
UNROLL for (int pass = MIN(PASSES, HELD); pass < HELD + AHEAD; pass++) PREFETCH_PASS(pass)

AWAIT();
OPERANDS operands;
if (stores) FETCH(row, unit, &operands);
ROLLED for (int r = 0; r < ROWS; r++) {
    float4 given[PIECES];
    EACH_PIECE given[i] = IN_INPUT(i) ? x(r, 4 * PIECE(i)) : (float4)0;
    float4 found = 0;
    EACH_PIECE {
#if NORMALIZES
        const float2 squares = fma(given[i].lo, given[i].lo, given[i].hi * given[i].hi);
        found.x += squares.x + squares.y;
        given[i] *= gains[i];
#endif
        const float4 a = ASYMMETRIC ? given[i] : fabs(given[i]);
        if (ASYMMETRIC) found.y = fmax(fmax(fmax(-a.x, -a.y), fmax(-a.z, -a.w)), found.y);
        if (QUANTIZES) found.z = fmax(fmax(fmax(a.x, a.y), fmax(a.z, a.w)), found.z);
    }
    if (r) SYNC();
    found = $across_group(found, scratch);
#if NORMALIZES
    const float mean = fma(found.x, 1.0f / DEPTH, epsilon), factor = HAS_PTX ? native_rsqrt(mean) : rsqrt(mean);
    EACH_PIECE given[i] *= factor;
    found = fmax(found * factor, 0.0f);  // rounding keeps the order, so these are still the extremes
#endif
#if QUANTIZES
    $quantize(given, found.y, found.z, planes + r * PLANES * VECTORS, ranges + r);
#else
    EACH_PIECE if (IN_INPUT(i))
        planes[(r * PLANES + MOD(PIECE(i), PLANES)) * VECTORS + DIV(PIECE(i), PLANES)] = as_uint4(given[i]);
#endif
}
SYNC();

ROLLED for (int base = 0; base < PASSES; base += IN_FLIGHT) {
    UNROLL for (int turn = 0; turn < IN_FLIGHT; turn++) {
        const int pass = base + turn;
        if (pass >= PASSES) continue;
        if (PASSES >= HELD + AHEAD || TILES > SLOTS) PREFETCH_PASS(pass + HELD + AHEAD)
        ROLLED for (int r = 0; r < ROWS; r++) {
            const int zero = ASYMMETRIC ? as_int(ranges[r].y) : 0;
            SUM sum = 0;
            EACH_LOAD if (QUANTIZES || IN_ROW(i))  // beyond the row the weights are 0, which cancels any integer
                sum = $add_product(sum, w + i, planes + r * PLANES * VECTORS + (IN_ROW(i) ? VECTOR(i) : 0), zero);
            ((local SUM*)scratch)[(r * PASSES + pass) * WG + LID] = sum;
        }
        if (pass + 1 < PASSES) PREPARE_PASS(turn)
        if (pass + HELD < PASSES) LOAD_PASS(pass + HELD, turn)
    }
}
SYNC();

if (stores) {
    float results[2];
    UNROLL for (int matrix = 0; matrix < MATRICES; matrix++) {
        const local uint4* const parts = scratch + (LID * MATRICES + matrix) * (LANES / 4);
        CAT(SUM, 4) sums = 0;
        // Each work-item starts in another bank.
        UNROLL for (int i = 0; i < LANES / 4; i++) sums += AS(CAT(SUM, 4), parts[MOD(i + LID, LANES / 4)]);
        const float scale = QUANTIZES ? factors[matrix] * ranges[row].x : factors[matrix];
        results[matrix] = (float)((sums.x + sums.y) + (sums.z + sums.w)) * scale;
    }
#if MATRICES == 2
    FINISH(row, unit, &operands, as_long((float2)(results[0], results[1])));
#else
    FINISH(row, unit, &operands, results[0]);
#endif
}
