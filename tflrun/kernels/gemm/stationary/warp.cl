// A warp loads the whole patches of 16 * TM rows into registers, and then runs through CHUNKS of 4 * RUN output channels.
// The reduction may take any order, so each lane reads contiguous pieces. The weights are packed in the order of their
// fragments, with the columns permuted such that each lane ends up with RUN neighbouring channels of a row.
//
// The code around it gives `first_row`, `row_limit` and `first_chunk`, and the macros BEFORE_PATCHES, RUN_OPERANDS,
// FETCH_RUN(row, column, operands) and FINISH_RUN(row, column, operands, sums).
#define LANE MOD(LID, 32)
#define TN (RUN / 2)
#define ROW(r) MIN(first_row + DIV(LANE, 4) + (r) * 8, row_limit - 1)
#define K(step) (((step) * 4 + MOD(LANE, 4)) * PER_PIECE)

PIECE b[TN][STEPS];
#define LOAD_WEIGHTS(chunk)                                                   \
    UNROLL for (int j = 0; j < TN; j++) UNROLL for (int s = 0; s < STEPS; s++) \
        b[j][s] = fragments(((first_chunk + (chunk)) * TN + j) * STEPS + s, LANE * (int)sizeof(PIECE) / 4);
LOAD_WEIGHTS(0)
BEFORE_PATCHES;
X_PIECE loaded[TM * 2][STEPS];
PIECE a[TM * 2][STEPS];
UNROLL for (int r = 0; r < TM * 2; r++) {
    IN_SAMPLE(X_SAMPLE(ROW(r)));
    UNROLL for (int s = 0; s < STEPS; s++) loaded[r][s] = $read_X(args, X_ROW(ROW(r)), 0, K(s), true, padding);
}
UNROLL for (int r = 0; r < TM * 2; r++) UNROLL for (int s = 0; s < STEPS; s++)
    a[r][s] = X_STORED(loaded[r][s]) ^ (CHUNKS > 1 ? opaque_zero : 0);  // or each product would copy its fragment anew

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
    const int n = ((first_chunk + chunk) * 4 + MOD(LANE, 4)) * RUN;
    RUN_OPERANDS operands[TM * 2];
    UNROLL for (int r = 0; r < TM * 2; r++) {
        IN_SAMPLE(X_SAMPLE(ROW(r)));
        FETCH_RUN(X_ROW(ROW(r)), MIN(n, OUTPUTS - RUN), operands + r);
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
    if (chunk + 1 < CHUNKS) { LOAD_WEIGHTS(chunk + 1) }
    UNROLL for (int r = 0; r < TM * 2; r++) {
        CAT(T, 2) pairs[TN];
        UNROLL for (int j = 0; j < TN; j++) pairs[j] = r % 2 ? sums[r / 2][j].hi : sums[r / 2][j].lo;
        const bool wanted = first_row + DIV(LANE, 4) + r * 8 < row_limit && n < OUTPUTS;
        IN_SAMPLE(X_SAMPLE(ROW(r)));
        if (WHOLE_FRAGMENTS || wanted) FINISH_RUN(X_ROW(ROW(r)), n, operands + r, RESULTS(pairs));
    }
}
