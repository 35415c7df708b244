// Names that every body may use. The generator defines WG (the work-group size) and the HAS_ capabilities before
// this text, and for each function T (its element type), V (its vector width) and the suffix VN.

#pragma OPENCL FP_CONTRACT OFF
#if HAS_DOUBLES
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double precise;
#else
typedef float precise;
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

#define PASTE(a, b) a##b
#define CAT(a, b) PASTE(a, b)
#define VEC(type) CAT(type, VN)
#define CONVERT(type, x) CAT(convert_, type)(x)
#define AS(type, x) CAT(as_, type)(x)

// Vectors move as WORDS, the type of the same size with the widest lanes.
#define READ(p) AS(VEC(T), *(const global WORDS*)(p))

// Vectors at addresses that are aligned only for their elements.
#define LOAD_ANYWHERE(width, p) CAT(LOAD_, width)(0, p)
#define STORE_ANYWHERE(width, x, p) CAT(STORE_, width)(x, 0, p)
#define LOAD_1(offset, p) (*(p))
#define STORE_1(x, offset, p) (*(p) = (x))
#define LOAD_2 vload2
#define STORE_2 vstore2
#define LOAD_4 vload4
#define STORE_4 vstore4
#define LOAD_8 vload8
#define STORE_8 vstore8
#define LOAD_16 vload16
#define STORE_16 vstore16

// Positions are never negative, and unsigned division is cheaper.
#define DIV(a, b) ((int)((uint)(a) / (uint)(b)))
#define MOD(a, b) ((int)((uint)(a) % (uint)(b)))
#define WITHIN(a, length) ((uint)(a) < (uint)(length))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define MIN(a, b) ((b) < (a) ? (b) : (a))
#define MAX(a, b) ((a) < (b) ? (b) : (a))
#define CLAMP(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))  // keeps a NaN, unlike clamp()

#if WG == 1
#define LID 0
#define OVERLAPPED ROLLED
#define SYNC()
#else
#define LID ((int)get_local_id(0))
#define OVERLAPPED _Pragma("unroll 4")  // a GPU overlaps loads only within one iteration of a loop
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)
#endif

// Sets an error flag, for which the host raises an exception, and gives 0.
INLINE int fail(global int* flag) {
    *flag = 1;
    return 0;
}

INLINE float half_to_float(ushort bits) { return vload_half(0, (const half*)&bits); }

#define DEFINE_HALF_TO_FLOAT(n) \
    INLINE float##n half_to_float##n(ushort##n bits) { return vload_half##n(0, (const half*)&bits); }
DEFINE_HALF_TO_FLOAT(2)
DEFINE_HALF_TO_FLOAT(4)
DEFINE_HALF_TO_FLOAT(8)
DEFINE_HALF_TO_FLOAT(16)

INLINE ushort float_to_bfloat(float x) {
    const uint bits = as_uint(x);
    return isnan(x) ? (bits >> 16 & 0x8000) | 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE ushort float_to_half(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (half*)&bits);
    return bits;
}

// OpenCL's own division and root may be a few units off; one step with the exact remainder mends that.
#define DEFINE_DIVIDE(n)                                              \
    INLINE float##n divide##n(float##n a, float##n b) {               \
        const float##n q = a / b;                                     \
        if (HAS_EXACT_DIVISION) return q;                             \
        const float##n better = q + fma(-q, b, a) / b;                \
        return isfinite(better) && q != 0 ? better : q;               \
    }
DEFINE_DIVIDE()
DEFINE_DIVIDE(2)
DEFINE_DIVIDE(4)
DEFINE_DIVIDE(8)
DEFINE_DIVIDE(16)

INLINE float square_root(float x) {
    const float r = sqrt(x);
#if HAS_EXACT_DIVISION
    return r;
#else
    return isfinite(r) && r != 0 ? r + fma(-r, r, x) / (2 * r) : r;
#endif
}

// An unsigned number that orders as the float does, and back.
INLINE uint float_rank(float x) { return x < 0 ? ~as_uint(x) : as_uint(x) | 0x80000000u; }
INLINE float ranked_float(uint rank) { return as_float(rank >> 31 ? rank & 0x7fffffffu : ~rank); }

// Intersection over union of two boxes (top, left, bottom, right).
INLINE float overlap(float4 a, float4 b) {
    const float area_a = (a.z - a.x) * (a.w - a.y), area_b = (b.z - b.x) * (b.w - b.y);
    const float height = MIN(a.z, b.z) - MAX(a.x, b.x), width = MIN(a.w, b.w) - MAX(a.y, b.y);
    if (area_a <= 0 || area_b <= 0 || height <= 0 || width <= 0) return 0;
    return divide(height * width, area_a + area_b - height * width);
}

// Combines `variable` over each `lanes` neighbouring work-items and gives all of them the result, using `scratch`.
#define ACROSS_LANES(lanes, type, variable, combine)                               \
    UNROLL for (int left = lanes; left > 1; left = CEIL_DIV(left, 16)) {           \
        local type* const shared = (local type*)scratch + (LID - MOD(LID, lanes)); \
        const int kept = CEIL_DIV(left, 16);                                       \
        SYNC();                                                                    \
        shared[MOD(LID, lanes)] = variable;                                        \
        SYNC();                                                                    \
        variable = shared[MOD(LID, kept)];                                         \
        UNROLL for (int other = kept; other < left; other += kept) {               \
            const type a = variable, b = shared[MOD(LID, kept) + other];           \
            variable = combine;                                                    \
        }                                                                          \
    }

// Combines the lanes of a vector, and gives each of them the result.
#define ACROSS_VECTOR(type, lanes, variable, combine)                                                 \
    UNROLL for (int left = lanes; left > 1; left /= 2) {                                              \
        const type a = (type)(variable.even, variable.even), b = (type)(variable.odd, variable.odd);  \
        variable = combine;                                                                           \
    }

// floor(a / b) as doubles give it: a float quotient can round up to a whole number that the true one is below.
INLINE float floor_quotient(float a, float b) {
#if HAS_DOUBLES
    return floor((double)a / b);
#else
    const float whole = floor(divide(a, b)), rest = fma(-whole, b, a);
    return (b > 0 ? rest < 0 : rest > 0) && fabs(whole) <= 0x1p24f ? whole - 1 : whole;
#endif
}

// x / 6, correctly rounded, without a division.
INLINE float sixth(float x) {
    const float q = x * (1 / 6.0f), better = fma(fma(-6.0f, q, x), 1 / 6.0f, q);
    return fabs(q) < INFINITY && q != 0 ? better : q;
}
