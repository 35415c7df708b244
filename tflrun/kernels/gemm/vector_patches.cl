// Convolution on a CPU. A tile's patches are unpacked to floats once, and then multiplied block by block.
#define NR (NV * LANES)
#define PANELS CEIL_DIV(OUTPUTS, NR)

const int first_panel = MOD(tile, CEIL_DIV(PANELS, SPAN)) * SPAN;
const int group = MOD(DIV(tile, CEIL_DIV(PANELS, SPAN)), GROUPS);
const int m0 = DIV(tile, CEIL_DIV(PANELS, SPAN) * GROUPS) * BM, rows = MIN(BM, ROWS - m0);
local float* const patches = (local float*)scratch;

ROLLED for (int m = 0; m < CEIL_DIV(rows, MR) * MR; m++) {
    const int row = m0 + MIN(m, rows - 1);
    TAP_LOOP for (int t = 0; t < TAPS; t++) {
        local XF* const place = (local XF*)(patches + m * DEPTH + t * CHANNELS);
        if (TAP_INSIDE(row, t))
            for (int c = 0; c < CHANNELS / XV; c++)
                place[c] = CONVERT(XF, x(TAP_ROW(row, t), group * CHANNELS + c * XV)) - input_zero;
        else
            for (int c = 0; c < CHANNELS / XV; c++) place[c] = 0;
    }
}

