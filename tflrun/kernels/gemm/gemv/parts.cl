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

// The sum of the squares, the depth below zero and the height above it, each only if it is needed.
INLINE float4 $across_group(const float4 own, local uint4* scratch) {
#if NORMALIZES && ASYMMETRIC
    float4 all = own;
    ACROSS_GROUP(float4, all, (float4)(a.x + b.x, fmax(a.yz, b.yz), 0))
    return all;
#elif NORMALIZES && QUANTIZES
    float2 all = (float2)(own.x, fmax(own.y, own.z));
    ACROSS_GROUP(float2, all, (float2)(a.x + b.x, fmax(a.y, b.y)))
    return all.xyyy;
#elif ASYMMETRIC
    float2 all = own.yz;
    ACROSS_GROUP(float2, all, fmax(a, b))
    return all.xxyy;
#elif NORMALIZES || QUANTIZES
    float all = NORMALIZES ? own.x : fmax(own.y, own.z);
    ACROSS_GROUP(float, all, NORMALIZES ? a + b : fmax(a, b))
    return all;
#else
    return own;
#endif
}

// `range` gets the scale and the zero point. Every rounding is that of `ops.linear.hybrid`.
INLINE void $quantize(
    const float4 row[PIECES], const float depth, const float height, local uint4* planes, local float2* range) {
#if ASYMMETRIC
    const bool flat = depth == 0 && height == 0;
    const float scale = flat ? 1 : divide(height + depth, 255), inverse = divide(1.0f, scale);
    const float near = flat ? 0 : depth * inverse - 128;  // within 1e-3, so only a near tie needs the slow way
    float zero = rint(near);
    if (!(fabs(near - zero) < 0.499f && scale >= FLT_MIN && inverse >= FLT_MIN)) zero = zero_point_for(depth, height);
#else
    const float extent = height == 0 ? 127 : height, zero = 0;
    const float scale = divide(extent, 127.0f), inverse = divide(127.0f, extent);
#endif
    if (LID == 0) *range = (float2)(scale, zero);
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
