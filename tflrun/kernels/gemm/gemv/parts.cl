// The two halves of the matrix-vector kernel: putting a row of the input into local memory, and multiplying it by 16
// bytes of weights. In local memory, the elements that those bytes meet lie in PLANES vectors that are VECTORS apart,
// so that neighbouring work-items read neighbouring vectors. With 4-bit weights, a quantised row has its even elements
// in one plane and its odd ones in the other.
#define VECTORS (DEPTH * BITS / 128)
#define PLANES ((QUANTIZES ? 8 : 32) / BITS)
#define PIECES CEIL_DIV(DEPTH / 4, WG)
#define PIECE(i) ((i) * WG + LID)
#define EACH_PIECE UNROLL for (int i = 0; i < PIECES; i++) if (DEPTH / 4 % WG == 0 || PIECE(i) < DEPTH / 4)
#if QUANTIZES && !BLOCK
#define SUM int
#else
#define SUM float
#endif

// `range` gets the scale and the zero point. Every rounding is that of `ops.linear.hybrid`.
INLINE void $quantize(const float4 row[PIECES], local uint4* planes, local float2* range, local uint4* scratch) {
    float4 least = 0, most = 0;
    EACH_PIECE least = fmin(least, row[i]), most = fmax(most, row[i]);
    const float depth = fabs(fmin(fmin(least.x, least.y), fmin(least.z, least.w)));
    const float height = fmax(fmax(most.x, most.y), fmax(most.z, most.w));
#if ASYMMETRIC
    float2 sides = (float2)(depth, height);
    ACROSS_GROUP(float2, sides, fmax(a, b))
    if (LID == 0) {
        const bool flat = sides.x == 0 && sides.y == 0;
        *range = flat ? (float2)(1, 0) : (float2)(divide(sides.y + sides.x, 255), zero_point_for(sides.x, sides.y));
    }
    SYNC();
    const float inverse = divide(1.0f, (*range).x), zero = (*range).y;
#else
    float extent = fmax(depth, height);
    ACROSS_GROUP(float, extent, fmax(a, b))
    extent = extent == 0 ? 127 : extent;
    if (LID == 0) *range = (float2)(divide(extent, 127.0f), 0);
    const float inverse = divide(127.0f, extent), zero = 0;
#endif
    EACH_PIECE {
        const float4 whole = trunc(row[i] * inverse + copysign((float4)0.5f, row[i])), lowest = -127 - ASYMMETRIC;
        const float4 stored = select(lowest, fmin(fmax(whole + zero, lowest), 127.0f), fabs(whole) < INFINITY);
        const uint4 bytes = as_uint4(convert_int4(stored)) & 0xff;
#if BITS == 8
        ((local uint*)planes)[PIECE(i)] = bytes.x | bytes.y << 8 | bytes.z << 16 | bytes.w << 24;
#else
        ((local ushort*)planes)[PIECE(i)] = bytes.x | bytes.z << 8;
        ((local ushort*)(planes + VECTORS))[PIECE(i)] = bytes.y | bytes.w << 8;
#endif
    }
}

#if QUANTIZES
INLINE int $dot16(const uint4 a, const uint4 b, const int sum) {
    return dot_char(a.w, b.w, dot_char(a.z, b.z, dot_char(a.y, b.y, dot_char(a.x, b.x, sum))));
}

// A nibble in the high half of a byte is 16 times its value, with its sign.
INLINE int $product(const uint4 w, const local uint4* input, const int zero) {
    const uint4 ones = 0x01010101;
#if BITS == 8
    return $dot16(w, input[0], 0) - (ASYMMETRIC ? zero * $dot16(w, ones, 0) : 0);
#else
    const uint4 even = w << 4 & 0xf0f0f0f0, odd = w & 0xf0f0f0f0;
    const int sum = $dot16(even, input[0], $dot16(odd, input[VECTORS], 0));
    return (sum - (ASYMMETRIC ? zero * $dot16(even, ones, $dot16(odd, ones, 0)) : 0)) >> 4;
#endif
}
#else
INLINE float $product(const uint4 w, const local uint4* input, const int zero) {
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
    return (sum.x + sum.y) + (sum.z + sum.w);
}
#endif
