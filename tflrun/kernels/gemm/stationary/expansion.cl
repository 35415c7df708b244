// A tile is a band of BAND output lines and a range of SPAN channels. Its warps compute the expanded lines that the band
// needs into local memory, inside a border of the zero point, and then its work-items filter them strip by strip.
#define BAND_LINES ((BAND - 1) * LINE_STRIDE + 3)
#define BANDS CEIL_DIV(HEIGHT, BAND)
#define SPANS CEIL_DIV(OUTPUTS, SPAN)
const int first_channel = MOD(tile, SPANS) * SPAN, band = MOD(DIV(tile, SPANS), BANDS), image = DIV(tile, SPANS * BANDS);
const int top = band * BAND * LINE_STRIDE - ABOVE, top_row = (image * OUT_Y + top) * OUT_X;
local uchar* const expanded = (local uchar*)scratch;
for (int slot = LID; slot < BAND_LINES * PITCH; slot += WG)
    if (!(WITHIN(top + DIV(slot, PITCH), OUT_Y) & WITHIN(MOD(slot, PITCH) - LEFT, OUT_X)))
        UNROLL for (int i = 0; i < SPAN / 8; i++) ((local uint2*)(expanded + slot * SPAN))[i] = border;
AWAIT();

#define BEFORE_PATCHES
#define RUN_OPERANDS INNER_OPERANDS
#define FETCH_RUN INNER_FETCH
#define SLOT_OF(row) ((row) - top_row + DIV((row) - top_row, OUT_X) * (PITCH - OUT_X) + LEFT)
#define FINISH_RUN(row, n, operands, sums)                                                    \
    *(local uint2*)(expanded + SLOT_OF(row) * SPAN + (n - first_channel)) = as_uint2(INNER(operands, sums))
const int row_start = top_row + MAX(-top, 0) * OUT_X, row_limit = top_row + MIN(BAND_LINES, OUT_Y - top) * OUT_X;
ROLLED for (int pass = 0; pass < PASSES; pass++) {
    const int job = pass * (WG / 32) + DIV(LID, 32);
    const int first_row = row_start + DIV(job, PARTS) * 16 * TM;
    const int first_chunk = DIV(first_channel, 32) + MOD(job, PARTS) * CHUNKS;
    if (HAS_PTX && first_row >= row_limit) break;  // tensor cores need only a whole warp
    @WARP@
}
SYNC();

#define BEFORE_TAPS
#define READ_TAP(line, i) *(const local uint*)(corner + (line * PITCH + i) * SPAN)
ROLLED for (int item = LID; item < BAND / STRIP * WIDTH * (SPAN / 4); item += WG) {
    const int channel = MOD(item, SPAN / 4) * 4, col = first_channel + channel;
    const int out_x = MOD(DIV(item, SPAN / 4), WIDTH), line = DIV(item, SPAN / 4 * WIDTH) * STRIP;
    const int first = (image * HEIGHT + band * BAND + line) * WIDTH + out_x, pixels = HEIGHT - band * BAND - line;
    if (pixels <= 0 || (OUTPUTS % SPAN && col >= OUTPUTS)) continue;
    const local uchar* const corner = expanded + (line * LINE_STRIDE * PITCH + out_x * COLUMN_STRIDE) * SPAN + channel;
    @STRIP@
}
