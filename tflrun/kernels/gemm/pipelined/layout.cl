// What the pieces of the pipelined matrix product agree on.
// A stage is BM rows of patches and then BN rows of weights. Its pieces are swizzled as Hopper's tensor cores expect,
// which also spreads the same piece of eight neighbouring rows over all banks.
#define PER_PIECE (16 / (int)sizeof(X))
#define LINES (WG / PIECES)
#define ROUNDS(rows) CEIL_DIV(rows, LINES)
#define SLOT(line, piece) ((line) * PIECES + ((piece) ^ MOD(DIV(line, 8 / PIECES), PIECES)))
#define STAGE ((BM + BN) * PIECES)
#define IN_DEPTH(k) (CHUNKS * SPLIT_K * PIECES * PER_PIECE == DEPTH || (k) < DEPTH)

// A row of the product is a pixel of some sample, and a column an output channel of the tile's group.
#define X_ROWS BM
#define X_LIMIT (ROWS * SAMPLES)
#define X_SAMPLE(index) (SAMPLES > 1 ? DIV(index, ROWS) : 0)
#define X_ROW(index) (SAMPLES > 1 ? MOD(index, ROWS) : (index))
#define TAP(k) (TAPS == 1 ? 0 : DIV(k, CHANNELS))
#define X_INSIDE(row, k) TAP_INSIDE(row, TAP(k))
#define X_READ(row, k) x(TAP_ROW(row, TAP(k)), group * CHANNELS + (k) - TAP(k) * CHANNELS)
#define W_ROWS BN
#define W_LIMIT OUTPUTS
#define W_SAMPLE(index) 0
#define W_ROW(index) (group * OUTPUTS + (index))
#define W_INSIDE(row, k) true
#define W_READ(row, k) weights(row, k)

// The eight warps form a grid of DOWN by 8 / DOWN, and each has TM by TN fragments of 16 by 8 accumulators.
// Accumulators 4j to 4j + 3 of lane l are rows l / 4 and l / 4 + 8 of fragment j, in column 2 * (l % 4) and the next.
#define LANE MOD(ITEM, 32)
#define WARP_ROW(i) (((i) * DOWN + MOD(DIV(ITEM, 32), DOWN)) * 16)
#define WARP_COLUMN (DIV(ITEM, 32 * DOWN) * TN * 8)
#define EACH_ACCUMULATOR UNROLL for (int i = 0; i < TM; i++) UNROLL for (int j = 0; j < TN * 4; j++)
