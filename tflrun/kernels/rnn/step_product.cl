// The rows wait in local memory, padded with zeros to CHUNKS of 16 bytes. Weights are loaded AHEAD chunks early:
// within an iteration, NVIDIA's compiler would keep only two loads in flight.
#define ITEMS CEIL_DIV(OUTPUTS, EACH)
#define WEIGHTS(k, j) as_uint4(weights(k, 4 * MIN(item + (j) * ITEMS, OUTPUTS - 1)))
ROLLED for (int i = LID; i < ROWS * CHUNKS * CHUNK; i += WG) {
    const int col = MOD(i, CHUNKS * CHUNK);
    ((local X*)scratch)[i] = col < DEPTH ? x(DIV(i, CHUNKS * CHUNK), col) : 0;
}
SYNC();

ROLLED for (int item = LID; item < ITEMS; item += WG) {
    T sums[ROWS][EACH] = {{0}};
    uint4 next[AHEAD][EACH];
    UNROLL for (int i = 0; i < AHEAD; i++) UNROLL for (int j = 0; j < EACH; j++) next[i][j] = WEIGHTS(i, j);
    ROLLED for (int k = 0; k < CHUNKS; k += AHEAD) UNROLL for (int i = 0; i < AHEAD; i++) {
        UNROLL for (int row = 0; row < ROWS; row++) {
            const uint4 a = scratch[row * CHUNKS + k + i];
#define DOT(word, sum) CAT(dot_, X)(a.word, next[i][j].word, sum)
            UNROLL for (int j = 0; j < EACH; j++) sums[row][j] = DOT(s3, DOT(s2, DOT(s1, DOT(s0, sums[row][j]))));
        }
        if (k + AHEAD < CHUNKS) UNROLL for (int j = 0; j < EACH; j++) next[i][j] = WEIGHTS(k + AHEAD + i, j);
    }
    UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int j = 0; j < EACH; j++)
        if (OUTPUTS % EACH == 0 || item + j * ITEMS < OUTPUTS) STORE(row, item + j * ITEMS, sums[row][j]);
}
#undef ITEMS
#undef WEIGHTS
#undef DOT
