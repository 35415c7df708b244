// LANES work-items share a row. With a table of exponentials, this is LiteRT's fixed-point softmax.
const int lane = MOD(LID, LANES);
#define EACH_COLUMN OVERLAPPED for (int col = lane; col < COLUMNS; col += LANES)

ROLLED for (int round = 0; round < ROUNDS; round++) {
    const int wanted = (tile * ROUNDS + round) * (WG / LANES) + DIV(LID, LANES), row = MIN(wanted, ROWS - 1);
#if FIXED_POINT
    int top = INT_MIN;
    EACH_COLUMN top = MAX(top, (int)x(row, col));
    ACROSS_LANES(LANES, int, top, MAX(a, b))
    long sum = 0;
    EACH_COLUMN sum += shift_round(exponentials[top - x(row, col)], 12);
    ACROSS_LANES(LANES, long, sum, a + b)
    const int exponent = 63 - (int)clz(sum), shift = exponent + 12 - 8 * (int)sizeof(T);
    const int scale = reciprocal((int)(exponent <= 30 ? sum << (30 - exponent) : sum >> (exponent - 30)));
    if (wanted < ROWS) EACH_COLUMN {
        const int share = shift > 31 ? 0 : shift_round(high_mul(scale, exponentials[top - x(row, col)]), shift);
        STORE(row, col, (T)MIN(share + LOWEST, HIGHEST));
    }
#else
    float top = -FLT_MAX, sum = 0;
    EACH_COLUMN top = fmax(top, x(row, col));
    ACROSS_LANES(LANES, float, top, fmax(a, b))
    float compensation = 0;  // Kahan summation: what rounding lost is added to the next term
    EACH_COLUMN {
        const float term = exp((x(row, col) - top) * beta) + compensation, before = sum;
        sum += term;
        compensation = term - (sum - before);
    }
    ACROSS_LANES(LANES, float, sum, a + b)
    if (wanted < ROWS) EACH_COLUMN STORE(row, col, divide(exp((x(row, col) - top) * beta), sum));
#endif
}
#undef EACH_COLUMN
