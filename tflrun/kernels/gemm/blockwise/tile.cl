// A tile packs its rows once, LANES to a vector and four bytes to a word. Each MR rows of weights are then unpacked to
// bytes, and meet them in blocks of NV vectors, of which the matrix's last may have only REST.
#define PANELS CEIL_DIV(OUTPUTS, LANES)
#define WORDS_OF(load, row, col) \
    (int16)(as_int4(load(row, col)), as_int4(load(row, col + 16)), as_int4(load(row, col + 32)), as_int4(load(row, col + 48)))
const int first_panel = MOD(tile, CEIL_DIV(PANELS, SPAN)) * SPAN, m0 = DIV(tile, CEIL_DIV(PANELS, SPAN)) * VECTORS * LANES;
const int vectors = MIN(VECTORS, CEIL_DIV(ROWS - m0, LANES));
local int16* const packed = (local int16*)scratch;
local int* const words = (local int*)(packed + VECTORS * PITCH);
local float* const factors = (local float*)(words + MR * PITCH);

#define PATCH WORDS_OF(x, MIN(m0 + j * LANES + r, ROWS - 1), 4 * c)
ROLLED for (int j = 0; j < vectors; j++) PACK_TRANSPOSED(int, packed + j * PITCH, DEPTH / 4, LANES, PATCH)

ROLLED for (int first = first_panel * LANES; first < MIN((first_panel + SPAN) * LANES, OUTPUTS); first += LANES) {
    float16 totals[VECTORS * LANES];
    ROLLED for (int n = 0; n < MIN(LANES, OUTPUTS - first); n += MR) {
        ROLLED for (int i = 0; i < MR; i++) {
            const int output = MIN(first + n + i, OUTPUTS - 1);
            for (int c = 0; c < DEPTH / 4; c += LANES)
                STORE_ANYWHERE(LANES, WORDS_OF(weights, output, 4 * c), words + i * PITCH + c);
            for (int b = 0; b < BLOCKS; b += SV) STORE_ANYWHERE(SV, scales(output, b), factors + i * BLOCKS + b);
        }
        int j = 0;
        ROLLED for (; j + NV <= vectors; j += NV) $multiply(packed + j * PITCH, words, factors, totals + j * LANES + n);
#if REST
        if (j < vectors) $multiply_rest(packed + j * PITCH, words, factors, totals + j * LANES + n);
#endif
    }
    ROLLED for (int j = 0; j < vectors; j++)
        STORE_TRANSPOSED(totals + j * LANES, m0 + j * LANES, first, ROWS - m0 - j * LANES, OUTPUTS - first)
}
#undef PATCH
#undef PANELS
#undef WORDS_OF
