// Rows of three bytes a pixel start at any address. So a tile's source comes into local memory in aligned vectors, where
// a byte keeps its address modulo 16. A work-item blends four neighbouring bytes of each output row, and stores a word.
// If the rows are not ALIGNED, that word starts in the bytes of the lane before, so a warp's first lane only lends its
// own. The ends of the rows are then computed apart.
//
// With DENORMALS, a byte's bits are read as a float, which saves the conversion. That is 2^-149 times its value, and
// the weights make up for it by powers of two, so every product rounds as it would have.
#if DENORMALS
#define REAL(byte) as_float((uint)(byte))
#define FIRST_WEIGHT(w) ((w) * 0x1p126f)
#define SECOND_WEIGHT(w) ((w) * (SHORTCUT ? 0x1p7f : 0x1p23f))
#else
#define REAL(byte) ((float)(byte))
#define FIRST_WEIGHT(w) (w)
#define SECOND_WEIGHT(w) (w)
#endif
#define EACH_COLUMN UNROLL for (int p = 0; p < 4; p++)
#define PASSES CEIL_DIV(IN_ROWS * IN_CHUNKS, WG)

const int start = MOD(tile, ACROSS) * SPAN;
const int band = MOD(DIV(tile, ACROSS), GROUPS) * DEPTH, image = DIV(tile, ACROSS * GROUPS), top = FIRST_ROW + band;
const int first = bands[band], rows = bands[band + DEPTH] - first;
const int left = MAX((int)((long)MOD(tile, ACROSS) * LEFT_STEP >> 8) - LEFT_MARGIN, 0);  // a table would delay the loads
const uint origin = (uint)(image * IN_Y + top) * IN_LINE + left * CHANNELS;  // it wraps around for row -1
const int skew = ((uint)(size_t)input + origin) & 15;
local T* const pixels = (local T*)scratch;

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

// Columns beyond the picture repeat its last.
const int lane = MOD(LID, 32), column = start + 4 * (DIV(LID, 32) * (ALIGNED ? 32 : 31) + lane);
const bool stores = (ALIGNED || lane) && column + 4 <= OUT_LINE;
global T* result = output + ((image * OUT_Y + first) * OUT_LINE + column);
#define PIXEL(p) DIV(MIN(column + (p), OUT_LINE - 1), CHANNELS)
#define PLACE(p, pixel) (skew + ((pixel) - left) * CHANNELS + MOD(MIN(column + (p), OUT_LINE - 1), CHANNELS))
#define JOINED(bytes) as_uint((CAT(T, 4))(bytes[0], bytes[1], bytes[2], bytes[3]))
#if ALIGNED
#define PUT(word) if (stores) *(global uint*)result = word
#else
#define PUT(word) store_across_lanes(word, (global uchar*)result, stores)
#endif
#if AREA
local float* const heights = (local float*)(scratch + AT_ROWS);
local int* const starts = (local int*)(heights + OUT_ROWS * REACH_Y);
int places[4];
float shares[4][REACH_X];
EACH_COLUMN {
    places[p] = first_x[PIXEL(p)];
    UNROLL for (int j = 0; j < REACH_X; j++) shares[p][j] = shares_x[PIXEL(p) * REACH_X + j];
}
UNROLL for (int y = LID; y - LID < OUT_ROWS; y += WG)
    if (y < rows) {
        starts[y] = (first_y[first + y] - top) * IN_PITCH;
        UNROLL for (int i = 0; i < REACH_Y; i++) heights[y * REACH_Y + i] = SECOND_WEIGHT(shares_y[(first + y) * REACH_Y + i]);
    }
#else
local int2* const weights = (local int2*)(scratch + AT_ROWS);
local int* const ends = (local int*)(weights + OUT_ROWS);
int4 across[4];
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

if (column - 4 * lane < MIN(start + SPAN, OUT_LINE)) {
    T bytes[4];
#if AREA
    EACH_COLUMN {
        places[p] = PLACE(p, places[p]);
        UNROLL for (int j = 0; j < REACH_X; j++) shares[p][j] = FIRST_WEIGHT(shares[p][j]);
    }
    _Pragma("unroll 2") for (int y = 0; y < rows; y++, result += OUT_LINE) {
        EACH_COLUMN {
            const local T* const window = pixels + starts[y] + places[p];
            float sum = 0;
            UNROLL for (int i = 0; i < REACH_Y; i++) {
                float line = REAL(window[i * IN_PITCH]) * shares[p][0];
                UNROLL for (int j = 1; j < REACH_X; j++) line += REAL(window[i * IN_PITCH + j * CHANNELS]) * shares[p][j];
                line *= heights[y * REACH_Y + i];
                sum = i ? sum + line : line;
            }
            bytes[p] = CAT(CAT(convert_, T), _sat_rte)(sum);
        }
        PUT(JOINED(bytes));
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
    // LiteRT's sum takes 13 operations. With SHORTCUT, blends across and then down estimate it, plus a half, as a number
    // with 16 bits of fraction: in a denormal, for which the weights across come times 2^16, or else beside 256. All
    // roundings of both ways together come to less than 14 units of the last bit. So the estimate is given 16 more, and
    // decides the result unless it is then within 32 units above a whole number.
#define ESTIMATE(pair, p)                \
    fma(pair[p].y, as_float(across[p].w), \
        fma(pair[p].x, as_float(across[p].z), DENORMALS ? 0x8010p-149f : 256 + 0x8010p-16f))
    int lefts[4], rights[4];
    CAT(WEIGHT, 2) upper[4], lower[4];
    EACH_COLUMN lefts[p] = PLACE(p, across[p].x), rights[p] = PLACE(p, across[p].y), lower[p] = PAIR(0, p);
#if SHORTCUT
    float above[4], below[4];
    EACH_COLUMN below[p] = ESTIMATE(lower, p);
#endif
    int y = 0;
    OVERLAPPED for (int s = 1; s <= DEPTH; s++) {
        EACH_COLUMN upper[p] = lower[p], lower[p] = PAIR(s, p);
#if SHORTCUT
        EACH_COLUMN above[p] = below[p], below[p] = ESTIMATE(lower, p);
#endif
        ROLLED for (const int end = ends[s - 1]; y < end; y++, result += OUT_LINE) {
            const int2 down = weights[y];
            uint word;
#if SHORTCUT
            uint found[4];
            EACH_COLUMN found[p] = as_uint(fma(below[p] - above[p], as_float(down.y), above[p])) << !DENORMALS;
            word = pick_bytes(pick_bytes(found[0], found[1], 0x62), pick_bytes(found[2], found[3], 0x62), 0x5410);
            if (!(found[0] & 0xffe0) | !(found[1] & 0xffe0) | !(found[2] & 0xffe0) | !(found[3] & 0xffe0))
#endif
            {
                EACH_COLUMN bytes[p] = EXACT(p);
                word = JOINED(bytes);
            }
            PUT(word);
        }
    }
#endif
}

#if !ALIGNED
#define END(count, at)                                                                      \
    ROLLED for (int i = LID; i < rows * count; i += WG) {                                   \
        const int row = image * OUT_Y + first + DIV(i, count), col = at + MOD(i, count);    \
        output[row * OUT_LINE + col] = alone(row * OUT_X + DIV(col, CHANNELS), MOD(col, CHANNELS)); \
    }
if (start == 0) END(4, 0)
if (start == (ACROSS - 1) * SPAN) END(6, OUT_LINE - 6)
#endif
#undef REAL
#undef FIRST_WEIGHT
#undef SECOND_WEIGHT
#undef EACH_COLUMN
#undef PASSES
#undef CHUNK
#undef PIXEL
#undef PLACE
#undef SAMPLE
#undef EXACT
#undef PAIR
#undef ESTIMATE
#undef JOINED
#undef PUT
#undef END
