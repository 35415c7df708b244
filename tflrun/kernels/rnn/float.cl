// A cell in floats. With matrices of bytes, their operands are quantised at every step; that magnifies any rounding,
// so each operation here is LiteRT's own, in its order.
//   numbers: RECURRENT_SCALE(gate), PROJECTION_SCALE, CELL_CLIP and PROJECTION_CLIP (0 for none)
//   options: ACTIVATION (an expression of x0), LINEAR (whether that is x0 itself) and ASYMMETRIC

INLINE void $make_operand(CELL_PARAMETERS, const ROOM float* x, int count, bool projecting, ROOM $Element* operand,
                   $Scaling* scaling, local uint4* scratch) {
#if BYTES
    float2 reach = 0;  // below and above 0
    EACH(i, count) reach = fmax(reach, (float2)(-x[i], x[i]));
    ACROSS_LANES(WG, float2, reach, fmax(a, b))
    const float largest = fmax(reach.x, reach.y);
    float inverse = 0;
    if (largest > 0 && ASYMMETRIC) {
        scaling->scale = divide(reach.x + reach.y, 255);
        scaling->zero = zero_point_for(reach.x, reach.y);
        inverse = divide(1, scaling->scale);
    } else if (largest > 0) {
        scaling->scale = divide(largest, 127);
        inverse = divide(127, largest);
    }
#define OPERAND(x) fmin(fmax(trunc((x) * inverse + copysign(0.5f, x)) + scaling->zero, -127.0f - ASYMMETRIC), 127.0f)
#else
#define OPERAND(x) (x)
#endif
    EACH(i, CEIL_DIV(count, CHUNK) * CHUNK) operand[i] = i < count ? OPERAND(x[i]) : 0;
#undef OPERAND
}

INLINE float $accumulate(CELL_PARAMETERS, int g, float share, float product, float scale) {
    return share + product * (scale * RECURRENT_SCALE(g));
}

INLINE float $peep(CELL_PARAMETERS, int g, float gate, float weight, float cell) { return gate + weight * cell; }

INLINE float4 $moments(CELL_PARAMETERS, int g, const ROOM float* gate) {
    float sum = 0, squares = 0;
    for (int c = 0; c < CELLS; c++) sum += gate[c];
    const float mean = divide(sum, CELLS);
    for (int c = 0; c < CELLS; c++) squares += (gate[c] - mean) * (gate[c] - mean);
    return (float4)(mean, divide(1, square_root(divide(squares, CELLS) + 1e-8f)), 0, 0);
}

INLINE float $normalize(CELL_PARAMETERS, int g, float gate, float4 moments, float weight, float bias) {
    return (gate - moments.x) * moments.y * weight + bias;
}

INLINE float $logistic(CELL_PARAMETERS, float x) {
    const float h = CLAMP(x, -104.0f, 16.6355324f) * 0.5f, m = floor(h * 1.44269504f + 0.5f);
    const float r = m * 2.12194440e-4f + (h - m * 0.693359375f), square = r * r;
    const float even = square * 4.18986678e-2f + 0.499991417f, odd = square * 8.33471306e-3f + 0.166668773f;
    const float power = as_float(as_uint(m + (0x1p23f + 127)) << 23);
    const float root = (square * (r * odd + even) + (r + 1)) * power, e = root * root;
    return divide(e, 1 + e);
}

INLINE float $tanh(float wide) {
    const float x = CLAMP(wide, -7.90738964f, 7.90738964f), s = x * x;
    const float above = ((1.394553628e-8f * s + 2.102733560e-5f) * s + 3.520756727e-3f) * s + 1.340216100e-1f;
    const float below = (((8.015776984e-7f * s + 3.326951409e-4f) * s + 2.597254514e-2f) * s + 4.673548340e-1f) * s + 1;
    return divide(s * x * above + x, below);
}

INLINE float $activate(CELL_PARAMETERS, float x0) { return ACTIVATION; }

INLINE float $complement(float gate) { return 1 - gate; }

INLINE float $clip(float x, float limit) { return limit > 0 ? MAX(MIN(limit, x), -limit) : x; }

INLINE float $update(CELL_PARAMETERS, float cell, float forget, float input, float candidate) {
    return $clip(forget * cell + candidate * input, CELL_CLIP);
}

INLINE float $emit(CELL_PARAMETERS, float output, float cell, float candidate) {
    return output * (LINEAR ? candidate : $activate(CELL, cell));
}

INLINE float $project(CELL_PARAMETERS, float product, float bias, float scale) {
    return $clip(bias + product * (scale * PROJECTION_SCALE), PROJECTION_CLIP);
}
