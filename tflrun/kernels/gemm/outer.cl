// A tile packs its rows once, LANES to a vector. Then each panel of LANES outputs meets them in blocks of NV vectors,
// of which the matrix's last may have only REST.
#define PANELS CEIL_DIV(OUTPUTS, LANES)
const int first_panel = MOD(tile, CEIL_DIV(PANELS, SPAN)) * SPAN;
const int group = MOD(DIV(tile, CEIL_DIV(PANELS, SPAN)), GROUPS);
const int m0 = DIV(tile, CEIL_DIV(PANELS, SPAN) * GROUPS) * VECTORS * LANES;
const int vectors = MIN(VECTORS, CEIL_DIV(ROWS - m0, LANES));
local SUMS* const packed = (local SUMS*)scratch;

#define PATCH WORDS_OF(x, MIN(m0 + j * LANES + r, ROWS - 1), group * DEPTH + c * PER_WORD)
ROLLED for (int j = 0; j < vectors; j++) PACK_TRANSPOSED(T, packed + j * PITCH, DEPTH / PER_WORD, LANES, PATCH)

ROLLED for (int panel = first_panel; panel < MIN(first_panel + SPAN, PANELS); panel++) {
    const int first = group * OUTPUTS + panel * LANES, last = group * OUTPUTS + OUTPUTS - 1;
    SUMS totals[VECTORS * LANES];
    ROLLED for (int n = 0; n < MIN(LANES, OUTPUTS - panel * LANES); n += MR) {
#if UNPACKS
        local T* const block = (local T*)(packed + VECTORS * PITCH);
        ROLLED for (int i = 0; i < MR; i++)
            for (int c = 0; c < DEPTH / PER_WORD; c += LANES)
                STORE_ANYWHERE(LANES, WORDS_OF(weights, MIN(first + n + i, last), c * PER_WORD), block + i * PITCH + c);
#else
        const global T* const block = (const global T*)(matrix + (first + n) * DEPTH);
#endif
        int j = 0;
        ROLLED for (; j + NV <= vectors; j += NV)
            $multiply(packed + j * PITCH, block, totals + j * LANES + n);
#if REST
        if (j < vectors) $multiply_rest(packed + j * PITCH, block, totals + j * LANES + n);
#endif
    }
    ROLLED for (int j = 0; j < vectors; j++)
        STORE_TRANSPOSED(totals + j * LANES, m0 + j * LANES, first, ROWS - m0 - j * LANES, OUTPUTS - panel * LANES)
}
#undef PATCH
#undef PANELS
#undef WORDS_OF
#undef SUMS
