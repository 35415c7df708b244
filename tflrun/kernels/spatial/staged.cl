// Rows of three bytes a pixel start at any address. So a tile's source comes into local memory in aligned vectors, is
// blended there byte by byte, and leaves in aligned vectors. A byte has the same address modulo 16 in both memories.
//
// With DENORMALS, a byte's bits are read as a float, which saves the conversion. That is 2^-149 times its value, and
// the weights make up for it by powers of two, so every product rounds as it would have.
#if DENORMALS
#define REAL(byte) as_float((uint)(byte))
#define FIRST_WEIGHT(w) ((w) * 0x1p126f)
#define SECOND_WEIGHT(w) ((w) * 0x1p23f)
#else
#define REAL(byte) ((float)(byte))
#define FIRST_WEIGHT(w) (w)
#define SECOND_WEIGHT(w) (w)
#endif
#if AREA
#define LEFT(pixel) first_x[pixel]
#else
#define LEFT(pixel) horizontal(pixel, 0).x
#endif
#define EACH_COLUMN UNROLL for (int p = 0; p < EACH; p++)
#define PASSES CEIL_DIV(IN_ROWS * IN_CHUNKS, WG)

const int start = MOD(tile, ACROSS) * SPAN, width = MIN(SPAN, OUT_LINE - start);
const int band = MOD(DIV(tile, ACROSS), GROUPS) * DEPTH, image = DIV(tile, ACROSS * GROUPS), top = FIRST_ROW + band;
const int first = bands[band], rows = bands[band + DEPTH] - first, left = LEFT(DIV(start, CHANNELS));
const uint origin = (uint)(image * IN_Y + top) * IN_LINE + left * CHANNELS;  // it wraps around for row -1
const int skew = ((uint)(size_t)input + origin) & 15;
global T* const corner = output + ((image * OUT_Y + first) * OUT_LINE + start);
const int out_skew = (uint)(size_t)corner & 15;
local T* const pixels = (local T*)scratch;
local T* const results = (local T*)(scratch + AT_OUTPUT);

// Chunk i is 16 bytes of source row `row`, at `to` in local memory and at `from` in the input.
#define CHUNK(i)                                                                                \
    const int row = DIV(i, IN_CHUNKS), to = (row * IN_PITCH + skew & ~15) + MOD(i, IN_CHUNKS) * 16; \
    const uint from = origin - skew + to + (uint)row * (IN_LINE - IN_PITCH);                    \
    const bool whole = row < IN_ROWS && WITHIN(top + row, IN_Y) && from <= IN_SIZE - 16
uint4 chunks[PASSES];
UNROLL for (int pass = 0; pass < PASSES; pass++) {
    CHUNK(pass * WG + LID);
    chunks[pass] = whole ? *(const global uint4*)(input + from) : (uint4)0;
}

// A warp takes 32 * EACH neighbouring columns. Those beyond the picture repeat its last.
const int lane = MOD(LID, 32), column = (LID - lane) * EACH + lane;
#define PIXEL(p) DIV(start + MIN(column + 32 * (p), width - 1), CHANNELS)
#define PLACE(p, pixel) (skew + ((pixel) - left) * CHANNELS + MOD(start + MIN(column + 32 * (p), width - 1), CHANNELS))
#if !AREA
local int2* const weights = (local int2*)(scratch + AT_ROWS);
local int* const ends = (local int*)(weights + OUT_ROWS);
int4 across[EACH];
EACH_COLUMN across[p] = horizontal(PIXEL(p), 0);
UNROLL for (int y = LID; y - LID < OUT_ROWS; y += WG)
    if (y < rows) weights[y] = vertical(first + y, 0).zw;
if (LID < DEPTH) ends[LID] = bands[band + LID + 1] - first;
#endif

UNROLL for (int pass = 0; pass < PASSES; pass++) {
    CHUNK(pass * WG + LID);
    if (row < IN_ROWS) *(local uint4*)(pixels + to) = chunks[pass];
}
if (top < 0 || top + IN_ROWS > IN_Y || origin < 16 || origin + (IN_ROWS - 1) * IN_LINE + 16 * IN_CHUNKS > IN_SIZE)
    ROLLED for (int i = LID; i < IN_ROWS * IN_CHUNKS; i += WG) {
        CHUNK(i);
        const uint nearest = from + (CLAMP(top + row, 0, IN_Y - 1) - top - row) * IN_LINE;
        if (!whole && top + row <= IN_Y)
            OVERLAPPED for (int j = 0; j < 16; j++) pixels[to + j] = nearest + j < IN_SIZE ? input[nearest + j] : 0;
    }
SYNC();

if (column - lane < width) {
    local T* result = results + out_skew + column;
#if AREA
    int places[EACH];
    float shares[EACH][REACH_X];
    EACH_COLUMN {
        places[p] = PLACE(p, first_x[PIXEL(p)]);
        UNROLL for (int j = 0; j < REACH_X; j++) shares[p][j] = FIRST_WEIGHT(shares_x[PIXEL(p) * REACH_X + j]);
    }
    OVERLAPPED for (int y = first; y < first + rows; y++, result += OUT_PITCH) EACH_COLUMN {
        const local T* const window = pixels + (first_y[y] - top) * IN_PITCH + places[p];
        float sum = 0;
        UNROLL for (int i = 0; i < REACH_Y; i++) {
            float line = REAL(window[i * IN_PITCH]) * shares[p][0];
            UNROLL for (int j = 1; j < REACH_X; j++) line += REAL(window[i * IN_PITCH + j * CHANNELS]) * shares[p][j];
            sum += line * SECOND_WEIGHT(shares_y[y * REACH_Y + i]);
        }
        result[32 * p] = CAT(CAT(convert_, T), _sat_rte)(sum);
    }
#else
#if FIXED_POINT
#define SAMPLE(byte) (byte)
#define EXACT(p) BLEND(, upper[p].x, upper[p].y, lower[p].x, lower[p].y, down.x, down.y, across[p].z, across[p].w)
#else
#define SAMPLE(byte) REAL(byte)
#define EXACT(p)                                                                                            \
    BLEND(, upper[p].x, upper[p].y, lower[p].x, lower[p].y, FIRST_WEIGHT(as_float(down.x)),                 \
          FIRST_WEIGHT(as_float(down.y)), SECOND_WEIGHT(as_float(across[p].z)), SECOND_WEIGHT(as_float(across[p].w)))
#endif
#define PAIR(s, p) (CAT(WEIGHT, 2))(SAMPLE(pixels[(s) * IN_PITCH + lefts[p]]), SAMPLE(pixels[(s) * IN_PITCH + rights[p]]))
    // LiteRT's sum takes 13 operations. With SHORTCUT, blends across and then down estimate it, plus 256.5, which leaves
    // 15 bits of fraction. All roundings of both ways together come to less than 7 units of the last. So the estimate
    // is given 8 more, and decides the result unless it is then within 16 units above a whole number.
#define ESTIMATE(pair, p)                                \
    fma(pair[p].y, FIRST_WEIGHT(as_float(across[p].w)), \
        fma(pair[p].x, FIRST_WEIGHT(as_float(across[p].z)), (256.5f + 0x8p-15f) / SECOND_WEIGHT(1.0f)))
    int lefts[EACH], rights[EACH];
    CAT(WEIGHT, 2) upper[EACH], lower[EACH];
    EACH_COLUMN lefts[p] = PLACE(p, across[p].x), rights[p] = PLACE(p, across[p].y), lower[p] = PAIR(0, p);
#if SHORTCUT
    float above[EACH], below[EACH];
    EACH_COLUMN below[p] = ESTIMATE(lower, p);
#endif
    int y = 0;
    UNROLL for (int s = 1; s <= DEPTH; s++) {
        EACH_COLUMN upper[p] = lower[p], lower[p] = PAIR(s, p);
#if SHORTCUT
        EACH_COLUMN above[p] = below[p], below[p] = ESTIMATE(lower, p);
#endif
        ROLLED for (const int end = ends[s - 1]; y < end; y++, result += OUT_PITCH) {
            const int2 down = weights[y];
#if SHORTCUT
            bool decided = true;
            EACH_COLUMN {
                const uint estimate = as_uint(fma(below[p] - above[p], as_float(down.y), above[p]));
                result[32 * p] = estimate >> 15;
                decided &= (estimate & 0x7ff0) != 0;
            }
            if (decided) continue;
#endif
            EACH_COLUMN result[32 * p] = EXACT(p);
        }
    }
#endif
}
SYNC();

// A warp stores a row: its whole vectors, and with a lane for each, the bytes before and behind them.
ROLLED for (int y = DIV(LID, 32); y < rows; y += WG / 32) {
    const int low = y * OUT_PITCH + out_skew, high = low + width;
    global T* const line = corner + (y * OUT_LINE - low);
    UNROLL for (int i = 0; i < CEIL_DIV(SPAN, 512); i++) {
        const int at = (low + 15 & ~15) + 16 * lane + 512 * i;
        if (at + 16 <= high) *(global uint4*)(line + at) = *(const local uint4*)(results + at);
    }
    const int at = lane < 16 ? (low + 15 & ~15) - 16 + lane : (high & ~15) - 16 + lane;
    if (WITHIN(at - low, width)) line[at] = results[at];
}
#undef REAL
#undef FIRST_WEIGHT
#undef SECOND_WEIGHT
#undef LEFT
#undef EACH_COLUMN
#undef PASSES
#undef CHUNK
#undef PIXEL
#undef PLACE
#undef SAMPLE
#undef EXACT
#undef PAIR
#undef ESTIMATE
