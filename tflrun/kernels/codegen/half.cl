// float32 to float16 for precision="half". A finite number that does not fit sets an error flag.
INLINE float largest_magnitude(float x) { return fabs(x); }
INLINE float largest_magnitude2(float2 x) { return fmax(fabs(x.x), fabs(x.y)); }
INLINE float largest_magnitude4(float4 x) { return largest_magnitude2(fmax(fabs(x.lo), fabs(x.hi))); }
INLINE float largest_magnitude8(float8 x) { return largest_magnitude4(fmax(fabs(x.lo), fabs(x.hi))); }
INLINE float largest_magnitude16(float16 x) { return largest_magnitude8(fmax(fabs(x.lo), fabs(x.hi))); }

#if HAS_MMA && HAS_PTX
INLINE ushort2 float_to_half2(float2 x) { return as_ushort2(pack_halves(x)); }
#define DEFINE_FLOAT_TO_HALF(n, m)                                          \
    INLINE ushort##n float_to_half##n(float##n x) {                         \
        return (ushort##n)(float_to_half##m(x.lo), float_to_half##m(x.hi)); \
    }
#else
#define DEFINE_FLOAT_TO_HALF(n, m)                  \
    INLINE ushort##n float_to_half##n(float##n x) { \
        ushort##n bits;                             \
        vstore_half##n##_rte(x, 0, (half*)&bits);   \
        return bits;                                \
    }
DEFINE_FLOAT_TO_HALF(2, )
#endif
DEFINE_FLOAT_TO_HALF(4, 2)
DEFINE_FLOAT_TO_HALF(8, 4)
DEFINE_FLOAT_TO_HALF(16, 8)

#define DEFINE_NARROW(n)                                                 \
    INLINE ushort##n narrow##n(float##n x, global int* flag) {           \
        const float largest = largest_magnitude##n(x);                   \
        if (largest >= 65520.0f && largest < INFINITY) *flag = 1;        \
        return float_to_half##n(x);                                      \
    }
DEFINE_NARROW()
DEFINE_NARROW(2)
DEFINE_NARROW(4)
DEFINE_NARROW(8)
DEFINE_NARROW(16)

// Two products of float16 added to a sum.
INLINE float dot_ushort(uint a, uint b, float sum) {
#pragma OPENCL FP_CONTRACT ON
    const float2 x = half_to_float2(as_ushort2(a)), y = half_to_float2(as_ushort2(b));
    return x.y * y.y + (x.x * y.x + sum);
}
