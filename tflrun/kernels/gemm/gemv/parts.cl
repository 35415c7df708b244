// The two halves of the matrix-vector kernel: putting a row of the input into local memory, and multiplying it by 16
// bytes of weights. In local memory, the elements that those bytes meet lie in PLANES vectors that are VECTORS apart,
// so that neighbouring work-items read neighbouring vectors. With 4-bit weights, a quantised row has its even elements
// in one plane and its odd ones in the other.
#define VECTORS (DEPTH * BITS / 128)
#define PLANES ((QUANTIZES ? 8 : 32) / BITS)
#define PIECES CEIL_DIV(DEPTH / 4, WG)
#define PIECE(i) ((i) * WG + LID)
#define EACH_PIECE UNROLL for (int i = 0; i < PIECES; i++)
#define IN_INPUT(i) (((i) + 1) * WG <= DEPTH / 4 || PIECE(i) < DEPTH / 4)
#if QUANTIZES && !BLOCK
#define SUM int
#else
#define SUM float
#endif

// Of the whole work-group, and where they are needed: the sum of the squares, the depth below zero, and the height
// above it or the largest magnitude. `scratch` must be free.
INLINE float4 $across_group(float4 own, local uint4* scratch) {
#if HAS_PTX && (NORMALIZES || QUANTIZES)
    local float* const sums = (local float*)scratch;
    local float2* const extremes = (local float2*)(sums + WG / 32);
    if (NORMALIZES) ACROSS_WARP(32, float, own.x, a + b)
    if (ASYMMETRIC) own.y = warp_maximum(own.y);
    if (QUANTIZES) own.z = warp_maximum(own.z);
    if (NORMALIZES) sums[DIV(LID, 32)] = own.x;
    if (QUANTIZES) extremes[DIV(LID, 32)] = own.yz;
    SYNC();
    const float8 all = *(local float8*)sums;
    const float4 halves = all.lo + all.hi;
    const float2 some = extremes[MOD(LID, WG / 32)];
    own.x = (halves.x + halves.y) + (halves.z + halves.w);
    if (ASYMMETRIC) own.y = warp_maximum(some.x);
    if (QUANTIZES) own.z = warp_maximum(some.y);
#elif NORMALIZES || QUANTIZES
    ACROSS_LANES(WG, float4, own, (float4)(a.x + b.x, fmax(a.yz, b.yz), 0))
#endif
    return own;
}

#if ASYMMETRIC
// The scale, its inverse and the zero point, for any range.
SELDOM float4 $exact_range(const float depth, const float height) {
    const float scale = depth + height == 0 ? 1 : divide(depth + height, 255), inverse = divide(1.0f, scale);
    return (float4)(scale, fma(inverse, 0.0f, inverse), depth + height == 0 ? 0 : zero_point_for(depth, height), 0);
}
#endif

// `range` gets the scale, and the zero point as an int. Every rounding is that of `ops.linear.hybrid`. What is not
// finite becomes the least value by way of a NaN, so an infinite inverse is made one.
INLINE void $quantize(
    const float4 row[PIECES], const float depth, const float height, local uint4* planes, local float2* range) {
#if ASYMMETRIC
    // A quotient that is corrected by its remainder, and a zero point within 1e-3. That will do, except near a tie.
    const float width = height + depth, rough = width * (1 / 255.0f);
    const float quotient = fma(fma(-255.0f, rough, width), 1 / 255.0f, rough), quick = quick_reciprocal(quotient);
    const float near = fma(depth, quick, -128.0f);
    float4 found = (float4)(quotient, quick, rint(near), 0);
    if (!(fabs(near - found.z) < 0.499f && width > 1e-20f && width < 1e20f)) found = $exact_range(depth, height);
    const float inverse = found.y;
    const int zero = (int)found.z;
    if (LID == WG - 1) *range = (float2)(found.x, as_float(zero));
#else
    const float extent = height == 0 ? 127 : height, quotient = divide(127.0f, extent);
    const float inverse = fma(quotient, 0.0f, quotient);
    const int zero = 0;
#endif
    EACH_PIECE {
        const float4 steps = fmax(row[i] * inverse + copysign((float4)0.5f, row[i]), ASYMMETRIC ? -512.0f : -127.0f);
        const int4 whole = convert_int4(steps) + zero;
#if BITS == 8
        if (IN_INPUT(i)) ((local uint*)planes)[PIECE(i)] = as_uint(saturate_char4(whole));
#else
        const uint bytes = as_uint(saturate_char4(whole.xzyw));
        local ushort* const even = (local ushort*)planes + PIECE(i);
        if (IN_INPUT(i)) even[0] = bytes, even[8 * VECTORS] = bytes >> 16;
#endif
    }
#if !ASYMMETRIC
    if (LID == WG - 1) *range = (float2)(divide(extent, 127.0f), 0);
#endif
}

// 16 bytes of weights, with all that can be worked out before the input is known.
typedef struct {
    uint4 words[QUANTIZES ? PLANES : 1];
    int total;    // negated
    float scale;  // of their block
} $Weights;

#if QUANTIZES
INLINE int $dot16(const uint4 a, const uint4 b, const int sum) {
    return dot_char(a.w, b.w, dot_char(a.z, b.z, dot_char(a.y, b.y, dot_char(a.x, b.x, sum))));
}

// A nibble in the high half of a byte is 16 times its value, with its sign.
INLINE void $prepare(const uint4 raw, const float scale, $Weights* w) {
    w->total = 0, w->scale = BITS == 4 ? scale * (1 / 16.0f) : scale;
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
        uint4 words = BITS == 8 ? raw : raw << (plane ? 0 : 4) & 0xf0f0f0f0;
        if (ASYMMETRIC) w->total = $dot16(words, (uint4)0xffffffff, w->total);
        if (BITS == 4) words = (uint4)(computed(words.x), computed(words.y), computed(words.z), computed(words.w));
        w->words[plane] = words;
    }
    if (ASYMMETRIC) w->total = computed(w->total);
    if (BLOCK) w->scale = as_float(computed(as_uint(w->scale)));
}

INLINE SUM $add_product(const SUM sum, const $Weights* w, const local uint4* input, const int zero) {
    int product = $dot16(w->words[0], input[0], ASYMMETRIC ? zero * w->total : 0);
    if (BITS == 4) product += $dot16(w->words[PLANES - 1], input[VECTORS], 0);
#if BLOCK
    return fma((float)product, w->scale, sum);
#else
    return sum + (BITS == 4 ? product >> 4 : product);
#endif
}
#else
INLINE void $prepare(const uint4 raw, const float scale, $Weights* w) { w->words[0] = raw, w->scale = scale; }

INLINE float $add_product(const float before, const $Weights* weights, const local uint4* input, const int zero) {
    const uint4 w = weights->words[0];
    const uint words[4] = {w.x, w.y, w.z, w.w};
    float4 sum = 0;
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
#pragma OPENCL FP_CONTRACT ON
#if BITS == 32
        const float4 factors = as_float4(w);
#elif BITS == 16
        const float4 factors = half_to_float4(as_ushort4((uint2)(words[2 * plane], words[2 * plane + 1])));
#else
        const uint word = words[plane * BITS / 8] >> plane * 4 * BITS % 32;
        const uint4 topmost = (uint4)word << (uint4)(32 - BITS, 32 - 2 * BITS, 32 - 3 * BITS, 32 - 4 * BITS);
        const float4 factors = convert_float4(as_int4(topmost) >> (32 - BITS));
#endif
        sum = factors * as_float4(input[plane * VECTORS]) + sum;
    }
    return before + ((sum.x + sum.y) + (sum.z + sum.w)) * (BLOCK ? weights->scale : 1);
}
#endif
