// The accumulators pass through local memory, PASS_ROWS rows at a time, so that results are stored in whole vectors.
// The epilogue's other operands are fetched BATCH vectors at a time, the first ones before that.
#define VECTORS (PASS_ROWS * BN / V)
local T* const staged = (local T*)stages;
ROLLED for (int pass = 0; pass < BM / PASS_ROWS; pass++) {
    ROLLED for (int first = 0; first < VECTORS; first += BATCH * WG) {
        OPERANDS operands[BATCH];
        UNROLL for (int r = 0; r < BATCH; r++) {
            const int at = first + r * WG + ITEM;
            const int m = MIN(m0 + pass * PASS_ROWS + DIV(at, BN / V), X_LIMIT - 1), n = n0 + MOD(at, BN / V) * V;
            IN_SAMPLE(X_SAMPLE(m));
            FETCH(X_ROW(m), group * OUTPUTS + (OUTPUTS % BN ? MIN(n, OUTPUTS - V) : n), &operands[r]);
        }
        if (first == 0) {
            if (pass) SYNC();
            UNROLL for (int i = 0; i < TM; i++) UNROLL for (int j = 0; j < TN * 2; j++) {
                const int m = MOD(WARP_ROW(i), PASS_ROWS) + j % 2 * 8 + DIV(LANE, 4);
                local T* const pair = staged + m * OUT_PITCH + WARP_COLUMN + j / 2 * 8 + MOD(LANE, 4) * 2;
                if (PASS_ROWS == BM || i == pass)
                    *(local CAT(T, 2)*)pair = (CAT(T, 2))(sums[i][2 * j], sums[i][2 * j + 1]);
            }
            SYNC();
        }
        UNROLL for (int r = 0; r < BATCH; r++) {
            const int at = first + r * WG + ITEM, line = DIV(at, BN / V), n = MOD(at, BN / V) * V;
            const int m = m0 + pass * PASS_ROWS + line;
            if ((VECTORS % (BATCH * WG) && at >= VECTORS) || m >= X_LIMIT) continue;
            if (OUTPUTS % BN && n0 + n >= OUTPUTS) continue;
            IN_SAMPLE(X_SAMPLE(m));
            FINISH(X_ROW(m), group * OUTPUTS + n0 + n, &operands[r], *(local VEC(T)*)(staged + line * OUT_PITCH + n));
        }
    }
}
