// An LSTM cell in integers: gates are Q3.12 before their functions and Q0.15 after, and states are int8 and int16.
//   parts: the tables logistic, gate_tanh and cell_tanh, indexed by the bits of an int16
//   numbers: a multiplier NAME_M and an exponent NAME_E for each of RECURRENT(gate), PEEPHOLE(gate), NORM(gate),
//            EMITTED and PROJECTION; LEAST_VARIANCE(gate), CELL_SHIFT, HIDDEN_ZERO, EMITTED_ZERO, and CELL_CLIP and
//            PROJECTION_CLIP (0 for none)

INLINE int $short(int x) { return MAX(MIN(x, SHRT_MAX), SHRT_MIN); }
INLINE int $char(int x) { return MAX(MIN(x, CHAR_MAX), CHAR_MIN); }
INLINE int $clip(int x, int limit) { return limit > 0 ? MAX(MIN(x, limit), -limit) : x; }

INLINE void $make_operand(CELL_PARAMETERS, const ROOM int* x, int count, bool projecting, ROOM char* operand,
                   $Scaling* scaling, local uint4* scratch) {
    EACH(i, CEIL_DIV(count, CHUNK) * CHUNK) operand[i] = i < count ? x[i] : 0;
    scaling->zero = projecting ? EMITTED_ZERO : HIDDEN_ZERO;
}

INLINE int $accumulate(CELL_PARAMETERS, int g, int share, int product, float scale) {
    return $short(share + rescale(product, RECURRENT_M(g), RECURRENT_E(g)));
}

#if WITH_PEEPHOLES
INLINE int $peep(CELL_PARAMETERS, int g, int gate, int weight, int cell) {
    return $short(gate + rescale(weight * cell, PEEPHOLE_M(g), PEEPHOLE_E(g)));
}
#endif

#if WITH_NORMS
// 1 / sqrt(x) as a multiplier and an exponent: five Newton steps in Q3.28, after scaling by a power of four.
INLINE int2 $inverse_root(int x) {
    if (x <= 1) return (int2)(INT_MAX, 0);
    const int pairs = ((int)clz(x) - 1) / 2 - 1, scaled = pairs < 0 ? x >> 2 : x << 2 * pairs;
    const int halved = shift_round(scaled >> 1, 1);
    int root = 1 << 28;
    for (int i = 0; i < 5; i++) {
        const int cube = MIN(high_mul(high_mul(root, root), root) * 64l, (long)INT_MAX);
        root = 8 * (high_mul(3 << 27, root) - high_mul(halved, cube));
    }
    return (int2)(high_mul(root, 1518500250) << MAX(pairs - 11, 0), MIN(pairs - 11, 0));
}

INLINE int4 $moments(CELL_PARAMETERS, int g, const ROOM int* gate) {
    long sum = 0, squares = 0;
    for (int c = 0; c < CELLS; c++) sum += gate[c], squares += gate[c] * gate[c];
    const long mean = sum * 1024 / CELLS;
    const int variance = (squares * ((1 << 20) / CELLS) - mean * mean) / (1 << 20);
    return (int4)((int)mean, $inverse_root(variance < 1 ? LEAST_VARIANCE(g) : variance), 0);
}

INLINE int $normalize(CELL_PARAMETERS, int g, int gate, int4 moments, int weight, int bias) {
    const int weighted = (uint)rescale(1024 * gate - moments.x, moments.y, moments.z) * weight + bias;
    return $short(rescale(shift_round(weighted, 10), NORM_M(g), NORM_E(g)));
}
#endif

INLINE int $logistic(CELL_PARAMETERS, int x) { return logistic(0, (ushort)x); }

INLINE int $activate(CELL_PARAMETERS, int x) { return gate_tanh(0, (ushort)x); }

INLINE int $complement(int gate) { return SHRT_MAX - gate; }

INLINE int $update(CELL_PARAMETERS, int cell, int forget, int input, int candidate) {
    return $clip($short(shift_round(forget * cell, 15) + shift_round(input * candidate, CELL_SHIFT)), CELL_CLIP);
}

INLINE int $emit(CELL_PARAMETERS, int output, int cell, int candidate) {
    return $char(rescale(output * cell_tanh(0, (ushort)cell), EMITTED_M, EMITTED_E) + EMITTED_ZERO);
}

#if WITH_PROJECTION
INLINE int $project(CELL_PARAMETERS, int product, int bias, float scale) {
    return $clip($char(rescale(product + bias, PROJECTION_M, PROJECTION_E) + HIDDEN_ZERO), PROJECTION_CLIP);
}
#endif
