// A row norm on a CPU. The sums run in blocks, to keep their rounding error small.
#define MEAN(result, term)                                                                          \
    ROLLED for (int first = 0; first < COLUMNS; first += 128 * V) {                                 \
        VEC(float) block = 0;                                                                       \
        for (int col = first; col < MIN(first + 128 * V, COLUMNS); col += V) block += term;         \
        result += block;                                                                            \
    }                                                                                               \
    SUM_LANES(result)                                                                               \
    result /= (float)COLUMNS;
#if V > 1
#define SUM_LANES(vector) ACROSS_VECTOR(VEC(float), V, vector, a + b)
#else
#define SUM_LANES(vector)
#endif
ROLLED for (int row = tile * SPAN; row < MIN((tile + 1) * SPAN, ROWS); row++) {
    VEC(float) mean = 0, variance = 0;
    if (CENTRED) { MEAN(mean, x(row, col)) }
    MEAN(variance, (x(row, col) - mean) * (x(row, col) - mean))
    const VEC(float) factor = 1.0f / sqrt(variance + epsilon);
    for (int col = 0; col < COLUMNS; col += V) STORE(row, col, (x(row, col) - mean) * factor);
}
#undef SUM_LANES
#undef MEAN
