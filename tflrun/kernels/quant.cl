// LiteRT's fixed-point arithmetic. quant.py is its twin on the host.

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

// The same on vectors for e < 0, given -e - 1. Shifting by all but one bit leaves the rounding bit last.
#define WIDEN(x) CONVERT(VEC(long), (VEC(int))(x))
#define SHRINK(x, m, shift) \
    ((((CONVERT(VEC(int), (WIDEN(x) * WIDEN(m) + (1 << 30)) >> 31) + (x >> 31)) >> shift) + 1) >> 1)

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
