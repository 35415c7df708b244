// A warp loads the whole patches of 16 * TM rows into registers, and then runs through CHUNKS of 4 * V output channels.
// Nothing passes through local memory. The reduction may take any order, so each lane reads contiguous pieces; the
// columns of the fragments are permuted such that each lane ends up with V neighbouring channels of a row.
#define LANE MOD(LID, 32)
#define TN (V / 2)
#define COLUMN(chunk) ((first_chunk + (chunk)) * 4 * V)
const int job = tile * (WG / 32) + DIV(LID, 32), first_chunk = MOD(job, PARTS) * CHUNKS;
const int m0 = DIV(job, PARTS) * 16 * TM + DIV(LANE, 4);
#define ROW(r) MIN(m0 + (r) * 8, X_LIMIT - 1)
#define K(step) (((step) * 4 + MOD(LANE, 4)) * PER_PIECE)

PIECE b[TN][STEPS];
#define LOAD_WEIGHTS(chunk)                                                                        \
    UNROLL for (int j = 0; j < TN; j++) {                                                          \
        const int n = COLUMN(chunk) + DIV(LANE, 8) * V + j * 2 + MOD(DIV(LANE, 4), 2);             \
        UNROLL for (int s = 0; s < STEPS; s++)                                                     \
            b[j][s] = W_STORED($read_W(args, MIN(n, OUTPUTS - 1), 0, K(s), true, 0));              \
    }
if (EARLY_WEIGHTS) { LOAD_WEIGHTS(0) }
AWAIT();
X_PIECE loaded[TM * 2][STEPS];
PIECE a[TM * 2][STEPS];
UNROLL for (int r = 0; r < TM * 2; r++) {
    IN_SAMPLE(X_SAMPLE(ROW(r)));
    UNROLL for (int s = 0; s < STEPS; s++) loaded[r][s] = $read_X(args, X_ROW(ROW(r)), 0, K(s), true, padding);
}
UNROLL for (int r = 0; r < TM * 2; r++) UNROLL for (int s = 0; s < STEPS; s++) a[r][s] = X_STORED(loaded[r][s]);

// Word pair `p` of the pieces makes one fragment.
#define PAIRS ((int)sizeof(PIECE) / 8)
#define PAIR(piece, p) ((p) ? LAST_PAIR(piece) : (piece).s01)
#define ROWS_OF(i, s, p) (uint4)(PAIR(a[2 * (i)][s], p), PAIR(a[2 * (i) + 1][s], p))
#define EACH_PAIR UNROLL for (int s = 0; s < STEPS; s++) UNROLL for (int p = 0; p < PAIRS; p++)
CAT(T, 4) start[TM];  // what the weights' zero point takes from each row
UNROLL for (int i = 0; i < TM; i++) {
    start[i] = 0;
#if OFFSET_WEIGHTS
    EACH_PAIR start[i] = WARP_MMA(X, ROWS_OF(i, s, p), (uint2)0x01010101, start[i]);
    start[i] *= -weight_zero;
#endif
}

ROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) {
    if (!EARLY_WEIGHTS) { LOAD_WEIGHTS(chunk) }
    const int n = COLUMN(chunk) + MOD(LANE, 4) * V;
    OPERANDS operands[TM * 2];
    UNROLL for (int r = 0; r < TM * 2; r++) {
        IN_SAMPLE(X_SAMPLE(ROW(r)));
        FETCH(X_ROW(ROW(r)), MIN(n, OUTPUTS - V), operands + r);
    }
    CAT(T, 4) sums[TM][TN];
    UNROLL for (int i = 0; i < TM; i++) UNROLL for (int j = 0; j < TN; j++) {
        sums[i][j] = start[i];
#if TF32
        float4 small = 0;
        EACH_PAIR multiply_floats(ROWS_OF(i, s, p), PAIR(b[j][s], p), SPLIT_FACTORS, &sums[i][j], &small);
        if (SPLIT_FACTORS) sums[i][j] += small;
#else
        EACH_PAIR sums[i][j] = WARP_MMA(X, ROWS_OF(i, s, p), PAIR(b[j][s], p), sums[i][j]);
#endif
    }
    if (EARLY_WEIGHTS && chunk + 1 < CHUNKS) { LOAD_WEIGHTS(chunk + 1) }
    UNROLL for (int r = 0; r < TM * 2; r++) {
        CAT(T, 2) pairs[TN];
        UNROLL for (int j = 0; j < TN; j++) pairs[j] = r % 2 ? sums[r / 2][j].hi : sums[r / 2][j].lo;
        if (m0 + r * 8 >= X_LIMIT || (PARTS * CHUNKS * 4 * V != OUTPUTS && n >= OUTPUTS)) continue;
        IN_SAMPLE(X_SAMPLE(ROW(r)));
        FINISH(X_ROW(ROW(r)), n, operands + r, RESULTS(pairs));
    }
}
