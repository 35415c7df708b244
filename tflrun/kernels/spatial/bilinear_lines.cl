// A tile is SPAN pixels of DEPTH output rows. Each source row is spread out to the output's width once: blended
// already, or as left and right corners where only LiteRT's order of operations gives its integers. The rows that use
// it are then blended in whole vectors, whatever the number of channels.
// The last vector of a pixel overlaps the one before it rather than leave the pixel.
#define LINE (SPAN * CHANNELS)
#define SPANS CEIL_DIV(OUT_X, SPAN)
const int x_first = MOD(tile, SPANS) * SPAN, pixels = MIN(SPAN, OUT_X - x_first), length = pixels * CHANNELS;
const int first = DIV(tile, SPANS) * DEPTH;
local WEIGHT* const spread = (local WEIGHT*)scratch;  // two source rows, even ones first, then any weights

#if SEPARABLE
#define ROW_WORDS LINE
#define BLEND_AT(n, width, i) \
    CONVERT(CAT(T, n), CAT(DOWN_, RULE)(n, LOAD_ANYWHERE(width, top + i), LOAD_ANYWHERE(width, bottom + i), y0, y1))
#else
#define ROW_WORDS (2 * LINE)
#define BLEND_AT(n, width, i)                                                                                   \
    BLEND(n, LOAD_ANYWHERE(width, top + i), LOAD_ANYWHERE(width, top + LINE + i), LOAD_ANYWHERE(width, bottom + i), \
          LOAD_ANYWHERE(width, bottom + LINE + i), y0, y1, LOAD_ANYWHERE(width, spread + 4 * LINE + i),         \
          LOAD_ANYWHERE(width, spread + 5 * LINE + i))
for (int i = 0; i < pixels; i++) {
    const int4 across = horizontal(x_first + i, 0);
    for (int c = 0; c < CHANNELS; c++) {
        spread[4 * LINE + i * CHANNELS + c] = as_float(across.z);
        spread[5 * LINE + i * CHANNELS + c] = as_float(across.w);
    }
}
#endif

int held[2] = {-1, -1};
ROLLED for (int row = first; row < MIN(first + DEPTH, IMAGES * OUT_Y); row++) {
    const int4 down = vertical(MOD(row, OUT_Y), 0);
    ROLLED for (int y = down.x; y <= down.y; y++) {
        const int source = DIV(row, OUT_Y) * IN_Y + y;
        if (held[y & 1] == source) continue;
        held[y & 1] = source;
        const global T* const from = input + source * (IN_X * CHANNELS);
        local WEIGHT* to = spread + (y & 1) * ROW_WORDS;
        ROLLED for (int i = 0; i < pixels; i++, to += CHANNELS) {
            const int4 across = horizontal(x_first + i, 0);
            for (int c = 0; c < CHANNELS; c += UNIT) {
                const int at = MIN(c, CHANNELS - UNIT);
                if (UNIT * sizeof(T) == 64) PREFETCH(from + IN_X * CHANNELS + across.x * CHANNELS + at);
                const CAT(WEIGHT, UN) left =
                    CONVERT(CAT(WEIGHT, UN), LOAD_ANYWHERE(UNIT, from + across.x * CHANNELS + at));
                const CAT(WEIGHT, UN) right =
                    CONVERT(CAT(WEIGHT, UN), LOAD_ANYWHERE(UNIT, from + across.y * CHANNELS + at));
#if SEPARABLE
                STORE_ANYWHERE(UNIT, left * AS(WEIGHT, across.z) + right * AS(WEIGHT, across.w), to + at);
#else
                STORE_ANYWHERE(UNIT, left, to + at);
                STORE_ANYWHERE(UNIT, right, to + LINE + at);
#endif
            }
        }
    }
    const local WEIGHT* const top = spread + (down.x & 1) * ROW_WORDS;
    const local WEIGHT* const bottom = spread + (down.y & 1) * ROW_WORDS;
    global T* const to = output + (row * OUT_X + x_first) * CHANNELS;
    const WEIGHT y0 = AS(WEIGHT, down.z), y1 = AS(WEIGHT, down.w);
    const int head = MIN((int)(-(uintptr_t)to / sizeof(T) % 16), length), body = (length - head) / 16 * 16;
    ROLLED for (int i = head; i < head + body; i += 16) {
        const CAT(T, 16) result = BLEND_AT(16, 16, i);
        if (LARGE) STREAM(result, (global CAT(T, 16)*)(to + i));
        else *(global CAT(T, 16)*)(to + i) = result;
    }
    ROLLED for (int rest = 0; rest < length - body; rest++) {
        const int i = rest < head ? rest : rest + body;
        to[i] = BLEND_AT(, 1, i);
    }
}
END_STREAM();
#undef BLEND_AT
#undef ROW_WORDS
#undef LINE
#undef SPANS
