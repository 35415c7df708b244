// LANES work-items share a row, of which each loads BATCH vectors at a time. A row of one batch stays in registers,
// and the epilogue's operands are loaded with it, so that the whole step waits for memory once.
#define HELD (BATCHES == 1)
#define COL(i) (((batch * BATCH + (i)) * LANES + MOD(LID, LANES)) * V)
#define INSIDE(i) (COLUMNS == BATCHES * BATCH * LANES * V || COL(i) < COLUMNS)
#define EACH UNROLL for (int i = 0; i < BATCH; i++)
#define LOAD_BATCH EACH loaded[i] = x(row, INSIDE(i) ? COL(i) : 0);
#define FETCH_BATCH EACH FETCH(row, INSIDE(i) ? COL(i) : 0, operands + i);
#define MEAN(result, term)                                              \
    {                                                                   \
        union { VEC(T) vector; T lanes[V]; } total;                     \
        total.vector = 0;                                               \
        ROLLED for (int batch = 0; batch < BATCHES; batch++) {          \
            if (!HELD) LOAD_BATCH                                       \
            VEC(T) block = 0;                                           \
            EACH if (INSIDE(i)) block += term;                          \
            total.vector += block;                                      \
        }                                                               \
        UNROLL for (int i = 0; i < V; i++) result += total.lanes[i];    \
        SUM_LANES(LANES, result)                                        \
        result = divide(result, COLUMNS);                               \
    }

const int wanted = tile * (WG / LANES) + DIV(LID, LANES), row = MIN(wanted, ROWS - 1);
VEC(T) loaded[BATCH];
OPERANDS operands[BATCH];
if (HELD) {
    const int batch = 0;
    LOAD_BATCH
    FETCH_BATCH
}
float mean = 0, variance = 0;
#if CENTRED
MEAN(mean, loaded[i])
#endif
MEAN(variance, (loaded[i] - mean) * (loaded[i] - mean))
const float factor = divide(1, square_root(variance + epsilon));
ROLLED for (int batch = 0; batch < BATCHES; batch++) {
    if (!HELD) {
        LOAD_BATCH
        FETCH_BATCH
    }
    EACH if (wanted < ROWS && INSIDE(i)) FINISH(row, COL(i), operands + i, (loaded[i] - mean) * factor);
}
#undef HELD
#undef COL
#undef INSIDE
#undef EACH
#undef LOAD_BATCH
#undef FETCH_BATCH
#undef MEAN
