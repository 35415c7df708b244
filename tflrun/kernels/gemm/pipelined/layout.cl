// What the pieces of the pipelined matrix product agree on.
// A stage is BM rows of patches, BN rows of weights, and any scales. Its pieces are swizzled as Hopper's tensor cores
// expect, which also spreads the same piece of eight neighbouring rows over all banks.
#define LINES (WG / PIECES)
#define ROUNDS(rows) CEIL_DIV(rows, LINES)
#define SLOT(line, piece) ((line) * PIECES + ((piece) ^ MOD(DIV(line, 8 / PIECES), PIECES)))
#define STAGE ((BM + BN + (BLOCK ? BN / 8 : 0)) * PIECES)
#define X_ROWS BM
#define W_ROWS BN

// The eight warps form a grid of DOWN by 8 / DOWN, and each has TM by TN fragments of 16 by 8 accumulators.
// Accumulators 4j to 4j + 3 of lane l are rows l / 4 and l / 4 + 8 of fragment j, in column 2 * (l % 4) and the next.
#define LANE MOD(ITEM, 32)
#define WARP_ROW(i) (((i) * DOWN + MOD(DIV(ITEM, 32), DOWN)) * 16)
#define WARP_COLUMN (DIV(ITEM, 32 * DOWN) * TN * 8)
#define EACH_ACCUMULATOR UNROLL for (int i = 0; i < TM; i++) UNROLL for (int j = 0; j < TN * 4; j++)
// The row that a lane names to `load_matrices`, from piece k on: for fragment i down, and for j and the next across.
#define ROW_FRAGMENT(stage, i, k) ((stage) + SLOT(WARP_ROW(i) + MOD(LANE, 16), (k) + DIV(LANE, 16)))
#define COLUMN_FRAGMENTS(stage, j, k) \
    ((stage) + BM * PIECES + SLOT(WARP_COLUMN + (j) * 8 + DIV(LANE, 16) * 8 + MOD(LANE, 8), (k) + MOD(DIV(LANE, 8), 2)))
