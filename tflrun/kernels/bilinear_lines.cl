// A tile is SPAN pixels of DEPTH output rows. The left and right corners of a source row are spread out to the
// output's width once; the rows that use them are then blended in whole vectors, whatever the number of channels.
// The last vector of a pixel overlaps the one before it rather than leave the pixel.
#define LINE (SPAN * CHANNELS)
#define SPANS CEIL_DIV(OUT_X, SPAN)
const int x_first = MOD(tile, SPANS) * SPAN, pixels = MIN(SPAN, OUT_X - x_first);
const int first = DIV(tile, SPANS) * DEPTH;
local WEIGHT* const weights = (local WEIGHT*)scratch;
local T* const corners = (local T*)(weights + 2 * LINE);

for (int i = 0; i < pixels; i++) {
    const int4 across = horizontal(x_first + i, 0);
    for (int c = 0; c < CHANNELS; c++) {
        weights[i * CHANNELS + c] = AS(WEIGHT, across.z);
        weights[LINE + i * CHANNELS + c] = AS(WEIGHT, across.w);
    }
}
int held[2] = {-1, -1};  // even source rows are spread into the first half of `corners`, odd ones into the second
ROLLED for (int row = first; row < MIN(first + DEPTH, IMAGES * OUT_Y); row++) {
    const int4 down = vertical(MOD(row, OUT_Y), 0);
    ROLLED for (int y = down.x; y <= down.y; y++) {
        const int source = DIV(row, OUT_Y) * IN_Y + y;
        if (held[y & 1] == source) continue;
        held[y & 1] = source;
        const global T* const from = input + source * (IN_X * CHANNELS);
        local T* to = corners + (y & 1) * 2 * LINE;
        for (int i = 0; i < pixels; i++, to += CHANNELS) {
            const int4 across = horizontal(x_first + i, 0);
            for (int c = 0; c < CHANNELS; c += UNIT) {
                const int at = MIN(c, CHANNELS - UNIT);
                STORE_ANYWHERE(UNIT, LOAD_ANYWHERE(UNIT, from + across.x * CHANNELS + at), to + at);
                STORE_ANYWHERE(UNIT, LOAD_ANYWHERE(UNIT, from + across.y * CHANNELS + at), to + LINE + at);
            }
        }
    }
    const local T *const top = corners + (down.x & 1) * 2 * LINE, *const bottom = corners + (down.y & 1) * 2 * LINE;
    global T* const to = output + (row * OUT_X + x_first) * CHANNELS;
    const WEIGHT y0 = AS(WEIGHT, down.z), y1 = AS(WEIGHT, down.w);
#define BLEND_AT(n, width, i)                                                                                      \
    STORE_ANYWHERE(width, BLEND(n, LOAD_ANYWHERE(width, top + i), LOAD_ANYWHERE(width, top + LINE + i),            \
                                LOAD_ANYWHERE(width, bottom + i), LOAD_ANYWHERE(width, bottom + LINE + i), y0, y1, \
                                LOAD_ANYWHERE(width, weights + i), LOAD_ANYWHERE(width, weights + LINE + i)), to + i)
    int i = 0;
    for (; i + 16 <= pixels * CHANNELS; i += 16) BLEND_AT(16, 16, i);
    ROLLED for (; i < pixels * CHANNELS; i++) BLEND_AT(, 1, i);
}
#undef BLEND_AT
#undef LINE
#undef SPANS
