// The two operands of a convolution as matrices: the patches (X) and the weights (W). A row of the product is a pixel of
// some sample, and a column an output channel of `group`. PADDED_DEPTH is the length of the reduction in whole pieces.
#define PER_PIECE (PIECE_BYTES / (int)sizeof(X))
#define IN_DEPTH(k) (PADDED_DEPTH == DEPTH || (k) < DEPTH)
#define X_LIMIT (ROWS * SAMPLES)
#define X_SAMPLE(index) (SAMPLES > 1 ? DIV(index, ROWS) : 0)
#define X_ROW(index) (SAMPLES > 1 ? MOD(index, ROWS) : (index))
#define TAP(k) (TAPS == 1 ? 0 : DIV(k, CHANNELS))
#define X_INSIDE(row, k) TAP_INSIDE(row, TAP(k))
#define X_READ(row, k) x(TAP_ROW(row, TAP(k)), group * CHANNELS + (k) - TAP(k) * CHANNELS)
#define X_READ_CLAMPED(row, k) \
    x((int)min((uint)TAP_ROW(row, TAP(k)), PIXELS - 1u), group * CHANNELS + (k) - TAP(k) * CHANNELS)
#define W_LIMIT OUTPUTS
#define W_SAMPLE(index) 0
#define W_ROW(index) (group * OUTPUTS + (index))
#define W_INSIDE(row, k) true
#define W_READ(row, k) weights(row, k)
#define W_READ_CLAMPED W_READ
