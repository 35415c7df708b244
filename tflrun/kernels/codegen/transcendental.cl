// Exponentials and activations without branches, on floats and on their vectors: VEC(logistic)(x). The header holds
// this text once for each suffix VN. The polynomials are minimax fits. A GPU has an instruction for 2**x, which its
// own exp and exp2 use; a CPU (WG == 1) adds the whole part of the exponent to the bits of a polynomial of the rest.
#define F VEC(float)
#define I VEC(int)
#define HORNER(p, x, c) p = fma(p, x, (F)(c))
#define ROUNDER 0x1.8p23f  // a sum with it is a whole number, which its low bits hold

// exp(x) within one unit in the last place on a CPU, denormal results included.
INLINE F VEC(exponential)(F x) {
#if WG == 1
    x = CLAMP(x, -176.0f, 89.0f);  // at the low end both factors below are 0, so that no slow underflow happens
    const F shifted = fma(x, (F)M_LOG2E_F, (F)ROUNDER), n = shifted - ROUNDER;
    const F r = fma(n, (F)-0x1.7f7d1cp-20f, fma(n, (F)-0x1.62e4p-1f, x));
    F p = 0.00138145697f;
    HORNER(p, r, 0.008368738f), HORNER(p, r, 0.041668389f), HORNER(p, r, 0.166665211f), HORNER(p, r, 0.49999994f);
    const I biased = AS(I, shifted) - (as_int(ROUNDER) - 254), first = biased >> 1;
    return (fma(p, r * r, r) + 1.0f) * AS(F, first << 23) * AS(F, (biased - first) << 23);
#else
    return exp(x);
#endif
}

// 2**x for x <= 0. A denormal result may become 0.
INLINE F VEC(decay)(F x) {
#if WG == 1
    x = MAX(x, -127.0f);
    const F shifted = x + (ROUNDER + 127), r = x - (shifted - (ROUNDER + 127));
    F p = 0.000153533751f;
    HORNER(p, r, 0.00133988785f), HORNER(p, r, 0.00961843692f), HORNER(p, r, 0.0555033237f);
    HORNER(p, r, 0.240226477f), HORNER(p, r, 0.693147182f), HORNER(p, r, 1.0f);
    return p * AS(F, AS(I, shifted) << 23);
#elif HAS_PTX
    return native_exp2(x);
#else
    return exp2(x);
#endif
}

// 1 / (1 + x) for 0 <= x < 2**126.
INLINE F VEC(over_one_plus)(F x) {
#if HAS_PTX
    return native_recip(1.0f + x);
#else
    return 1.0f / (1.0f + x);
#endif
}

// Below -9, LiteRT takes exp(x) for the result.
INLINE F VEC(logistic)(F x) {
    const F power = VEC(exponential)(x < -9.0f ? x : -x);
    return x < -9.0f ? power : VEC(over_one_plus)(power);
}

// tanh(x) from -2 |x| log2(e). Its error is absolute, so it is too coarse near 0.
INLINE F VEC(saturation)(F exponent, F x) {
    const F power = VEC(decay)(exponent), magnitude = fma(-2.0f * power, VEC(over_one_plus)(power), (F)1.0f);
    return x < 0.0f ? -magnitude : magnitude;
}

INLINE F VEC(hyperbolic_tangent)(F x) {
    const F square = x * x;
    F p = -0.00570493331f;
    HORNER(p, square, 0.0206390414f), HORNER(p, square, -0.0537397005f), HORNER(p, square, 0.133314416f);
    HORNER(p, square, -0.333332807f), HORNER(p, square, 1.0f);
    return fabs(x) > 0.625f ? VEC(saturation)(fabs(x) * (-2 * M_LOG2E_F), x) : p * x;
}

// x times the normal distribution function, whose tail beyond |x| is 2 to the power of a polynomial.
INLINE F VEC(gelu)(F x) {
    const F a = fabs(x);
    F p = -4.9839997e-07f;
    HORNER(p, a, 1.13511769e-05f), HORNER(p, a, -5.47056552e-05f), HORNER(p, a, -0.000444940582f);
    HORNER(p, a, 0.00744436914f), HORNER(p, a, -0.0527372025f), HORNER(p, a, -0.459139436f);
    HORNER(p, a, -1.15111148f), HORNER(p, a, -1.0f);
    const F tail = VEC(decay)(p);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

// x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x**3))).
INLINE F VEC(tanh_gelu)(F x) {
    const F exponent = fabs(x) * fma(x * x, (F)-0.102943240f, (F)-2.30220820f);
    return x * fma(VEC(saturation)(exponent, x), (F)0.5f, (F)0.5f);
}
#undef F
#undef I
#undef HORNER
#undef ROUNDER
