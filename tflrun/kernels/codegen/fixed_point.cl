// LiteRT's fixed-point arithmetic. core/fixed_point.py is its twin on the host.

INLINE int high_mul(int a, int b) { return (int)(((long)a * b + (1 << 30)) >> 31); }

// x / 2^shift, ties away from zero, for a shift from 0 to 31.
INLINE int shift_round(int x, int shift) {
    const int mask = (int)((1u << shift) - 1);
    return (x >> shift) + ((x & mask) > (mask >> 1) - (x >> 31));
}

// x * m * 2^(e - 31) with two roundings.
INLINE int rescale(int x, int m, int e) {
    return shift_round(high_mul((int)((uint)x << MAX(e, 0)), m), MAX(-e, 0));
}

// The upper word of x * m + addend in each lane. NVIDIA's cards do that in one instruction, which a compiler misses
// once it has moved the widening of `m` out of a loop.
#define WIDEN(x) CONVERT(VEC(long), (VEC(int))(x))
#if HAS_PTX
INLINE int high_mad(int x, int m, long addend) {
    int high;
    __asm__("{ .reg .b32 low; mad.lo.cc.s32 low, %1, %2, %3; madc.hi.s32 %0, %1, %2, %4; }"
            : "=r"(high) : "r"(x), "r"(m), "r"((int)addend), "r"((int)(addend >> 32)));
    return high;
}
#define DEFINE_HIGH_MAD(n, part)                                                                   \
    INLINE int##n high_mad##n(int##n x, int##n m, long##n addend) {                                \
        return (int##n)(high_mad##part(x.lo, m.lo, addend.lo), high_mad##part(x.hi, m.hi, addend.hi)); \
    }
DEFINE_HIGH_MAD(2, ) DEFINE_HIGH_MAD(4, 2) DEFINE_HIGH_MAD(8, 4) DEFINE_HIGH_MAD(16, 8)
#define HIGH_MAD(x, m, addend) VEC(high_mad)(x, (VEC(int))(m), addend)
#else
#define HIGH_MAD(x, m, addend) CONVERT(VEC(int), (WIDEN(x) * WIDEN(m) + (addend)) >> 32)
#endif

// `rescale` on vectors for e < 0, given -e - 1. Both roundings become one addend of the product: the second rounds
// ties away from zero, which for a negative number is to round up from one less.
#define ROUNDINGS(shift) (((VEC(long))(1L << 31) << WIDEN(shift)) + (1 << 30))
#define SHRINK(x, m, shift) (HIGH_MAD(x, m, ROUNDINGS(shift) - CONVERT(VEC(long), AS(VEC(uint), x) & 0x80000000u)) >> shift)

// If only positive results count, ties may all go up.
#define SHRINK_POSITIVE(x, m, shift) (HIGH_MAD(x, m, ROUNDINGS(shift)) >> shift)

// round((double)x * ratio), ties away from zero, for ratio = m * 2^(e - 64) with the top bit of m set.
// The product is rounded to a double's 53 bits first, as LiteRT's is.
INLINE int rescale_double(int x, ulong m, int e) {
    const ulong magnitude = abs(x);
    const int zeros = (int)clz(magnitude), shift = zeros - e - 1;
    ulong product = mul_hi(magnitude << zeros, m) >> 1;
    product += product >> 62 ? 512 : 256;
    const ulong rounded = shift > 64 ? 0 : shift < 1 ? ULONG_MAX : ((product >> (shift - 1)) + 1) >> 1;
    const int result = x == 0 ? 0 : (int)MIN(rounded, 1ul << 30);
    return x < 0 ? -result : result;
}

// 1 / (1 + f) in Q0.31, given (1 + f) / 2 in Q0.31: three Newton steps from 48/17 - 32/17 * x.
INLINE int reciprocal(int x) {
    int estimate = 1515870810 + high_mul(x, -1010580540);
    for (int i = 0; i < 3; i++) estimate += 4 * high_mul(estimate, (1 << 29) - high_mul(x, estimate));
    return add_sat(estimate, estimate);
}

// a / b * m * 2^(e - 31), for a divisor that is not 0. A shift outside 0 to 31 wraps, as LiteRT's does on x86-64.
INLINE int rescale_quotient(int a, int b, int m, int e) {
    if (b < 0) a = -a, b = -b;
    const int exponent = 31 - clz(b), headroom = clz(a < 0 ? ~a : a) - 1;
    const int scaled = high_mul(high_mul((int)((uint)a << headroom), reciprocal(b << (30 - exponent))), m);
    const int shift = exponent + headroom - e;
    return shift & 32 ? (scaled >> (shift & 31)) + (scaled >= 0) : shift_round(scaled, shift & 31);
}

// round(x), ties away from zero. What does not fit becomes the lowest int, as it does in LiteRT on x86-64.
INLINE int round_to_int(float x) {
    if (!(fabs(x) < 0x1p31f)) return INT_MIN;
    const int whole = (int)x;
    const float rest = x - (float)whole;
    return whole + (rest >= 0.5f) - (rest <= -0.5f);
}

// The zero point for floats from -depth to height, which LiteRT works out in doubles. Equal extremes make a tie that
// the last bit of a double decides, so a device without doubles repeats each rounding in integers.
#if HAS_DOUBLES
INLINE int zero_point_for(float depth, float height) {
    const double step = (double)(depth + height) / 255, below = depth / step, above = height / step;
    const double zero = round(128 + below < 127 + above ? below - 128 : 127 - above);
    return isnan(zero) ? 0 : (int)zero;
}
#else
INLINE ulong to_53_bits(ulong x) {
    const int spare = 11 - (int)clz(x);
    return spare <= 0 ? x : (x + (1ul << (spare - 1)) - 1 + (x >> spare & 1)) >> spare << spare;
}

INLINE int zero_point_for(float depth, float height) {
    if (isinf(height) || depth + height == 0) return 0;
    if (isinf(depth + height)) return 127;
    const bool from_below = depth < height * (127 / 128.0f);
    int side_exponent, range_exponent;
    ulong rest = (uint)(frexp(from_below ? depth : height, &side_exponent) * 0x1p24f), steps = 0;
    const ulong range = (ulong)(uint)(frexp(depth + height, &range_exponent) * 0x1p24f) << 40;
    const ulong step = to_53_bits(range / 255 | (range % 255 != 0));
    const int bits = rest ? 94 + side_exponent - range_exponent : 0;  // for 54 bits of fraction in `steps`
    for (int bit = 0; bit < bits; bit++) {
        rest *= 2, steps *= 2;
        if (rest >= step) rest -= step, steps++;
    }
    steps = to_53_bits(steps | (rest != 0));
    const long zero = from_below ? (long)steps - (128L << 54) : (127L << 54) - (long)steps;
    const int whole = (to_53_bits(abs(zero)) + (1ul << 53)) >> 54;
    return zero < 0 ? -whole : whole;
}
#endif
