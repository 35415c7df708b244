// In each pass, LANES work-items load one row of weights whole. The first pass is in registers and the next ones are
// on their way to the L2 cache before the tile waits for its input, which every tile then prepares for itself.
// Work-items leave their sums in local memory, and meet only once, when one of them adds up each result.
#define LOADS CEIL_DIV(VECTORS, LANES)
#define SPAN (WG / LANES / MATRICES)
#define VECTOR(i) ((i) * LANES + lane)
#define EACH_LOAD UNROLL for (int i = 0; i < LOADS; i++) if (VECTORS % LANES == 0 || VECTOR(i) < VECTORS)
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
#define SCALES(pass) (OWN(scales) + UNIT(pass) * (DEPTH / BLOCK))
#define LOAD_PASS(pass) EACH_LOAD w[i] = WEIGHTS(pass)[VECTOR(i)], s[i] = SCALES(pass)[DIV(VECTOR(i), BLOCK * BITS / 128)];
#define PREFETCH_SCALES(pass) if (lane * (128 / sizeof *scales) < DEPTH / BLOCK) PREFETCH_L2(SCALES(pass) + lane * (128 / sizeof *scales));
#else
#define LOAD_PASS(pass) EACH_LOAD w[i] = WEIGHTS(pass)[VECTOR(i)];
#define PREFETCH_SCALES(pass)
#endif
#define PREFETCH_PASS(pass)                                            \
    if ((pass) < PASSES) {                                             \
        if (lane * 8 < VECTORS) PREFETCH_L2(WEIGHTS(pass) + lane * 8); \
        PREFETCH_SCALES(pass)                                          \
    }

local uint4* const planes = scratch + SUMS_VECTORS;
local float2* const ranges = (local float2*)(planes + ROWS * PLANES * VECTORS);
const int lane = MOD(LID, LANES);
const int row = MIN(DIV(LID, PASSES * SPAN), ROWS - 1), unit = tile * PASSES * SPAN + MOD(LID, PASSES * SPAN);
const bool stores = LID < ROWS * PASSES * SPAN && unit < UNITS;

uint4 w[LOADS];
#if HALF_SCALES
ushort s[LOADS];
#else
float s[LOADS];
#endif
LOAD_PASS(0)
float factors[2] = {1, 1};
#if BITS <= 8 && !BLOCK
if (stores) factors[0] = WIDEN(scales[unit]);
#if MATRICES == 2
if (stores) factors[1] = WIDEN(other_scales[unit]);
#endif
#endif
#if NORMALIZES
float4 gains[PIECES];
EACH_PIECE gains[i] = gain(0, 4 * PIECE(i));
#endif
UNROLL for (int pass = 1; pass <= AHEAD; pass++) PREFETCH_PASS(pass)

AWAIT();
OPERANDS operands;
if (stores) FETCH(row, unit, &operands);
ROLLED for (int r = 0; r < ROWS; r++) {
    float4 given[PIECES];
    EACH_PIECE given[i] = x(r, 4 * PIECE(i));
    float4 squares = 0, least = 0, most = 0;
#if NORMALIZES
    EACH_PIECE squares += given[i] * given[i], given[i] *= gains[i];
#endif
    EACH_PIECE least = fmin(least, given[i]), most = fmax(most, given[i]);
    float4 found = (float4)((squares.x + squares.y) + (squares.z + squares.w), 0, 0, 0);  // and the depth and the height
    found.y = fabs(fmin(fmin(least.x, least.y), fmin(least.z, least.w)));
    found.z = fmax(fmax(most.x, most.y), fmax(most.z, most.w));
    found = $across_group(found, scratch);
#if NORMALIZES
    const float factor = divide(1, square_root(divide(found.x, DEPTH) + epsilon));
    EACH_PIECE given[i] *= factor;
    found = fmax(found * factor, 0.0f);  // rounding keeps the order, so these are still the extremes
#endif
#if QUANTIZES
    $quantize(given, found.y, found.z, planes + r * PLANES * VECTORS, ranges + r);
#else
    EACH_PIECE planes[(r * PLANES + MOD(PIECE(i), PLANES)) * VECTORS + DIV(PIECE(i), PLANES)] = as_uint4(given[i]);
#endif
}
SYNC();

ROLLED for (int pass = 0; pass < PASSES; pass++) {
    if (pass) LOAD_PASS(pass)
    PREFETCH_PASS(pass + 1 + AHEAD)
    ROLLED for (int r = 0; r < ROWS; r++) {
        const int zero = ASYMMETRIC ? (int)ranges[r].y : 0;
        SUM sum = 0;
        EACH_LOAD {
            const SUM product = $product(w[i], planes + r * PLANES * VECTORS + VECTOR(i), zero);
#if BLOCK
            sum += product * WIDEN(s[i]);
#else
            sum += product;
#endif
        }
        ((local SUM*)scratch)[(r * PASSES + pass) * WG + LID] = sum;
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
