// The loader of one operand: the patches (X) or the weights (W), whose letter stands in place of the at sign.
// A stage holds PIECES 16-byte pieces of each of the tile's rows. Each work-item loads the same piece of every
// LINES-th row: asynchronously if memory has the operand as the inner product wants it, else through registers.
#if @_ASYNC
INLINE void $load_@(const $Args* args, local uint4* stage, const int first, const int group, const int chunk,
                    const uint padding, global int* overflow) {
#else
INLINE void $fetch_@(const $Args* args, @_PIECE* loaded, const int first, const int group, const int chunk,
                     const uint padding) {
#endif
    const int piece = MOD(ITEM, PIECES), k = (chunk * PIECES + piece) * PER_PIECE;
    UNROLL for (int r = 0; r < ROUNDS(@_ROWS); r++) {
        const int line = r * LINES + DIV(ITEM, PIECES);
        if (@_ROWS % LINES && line >= @_ROWS) continue;
        const bool wanted = @_LIMIT % @_ROWS == 0 || first + line < @_LIMIT;
        IN_SAMPLE(@_SAMPLE(first + line));
        const int row = @_ROW(first + line);
#if @_ASYNC
        const bool present = wanted && IN_DEPTH(k), inside = @_INSIDE(row, k);
        if (@_FILLS && present && !inside) stage[SLOT(line, piece)] = (uint4)padding;
        else copy_async(stage + SLOT(line, piece), @_READ(row, k), present && inside);
#else
        loaded[r] = $read_@(args, row, group, k, wanted, padding);
#endif
    }
}

#if !@_ASYNC
INLINE void $put_@(const $Args* args, local uint4* stage, const @_PIECE* loaded, global int* overflow) {
    UNROLL for (int r = 0; r < ROUNDS(@_ROWS); r++) {
        const int line = r * LINES + DIV(ITEM, PIECES);
        if (@_ROWS % LINES == 0 || line < @_ROWS) stage[SLOT(line, MOD(ITEM, PIECES))] = @_STORED(loaded[r]);
    }
}

INLINE void $load_@(const $Args* args, local uint4* stage, const int first, const int group, const int chunk,
                    const uint padding, global int* overflow) {
    @_PIECE loaded[ROUNDS(@_ROWS)];
    $fetch_@(args, loaded, first, group, chunk, padding);
    $put_@(args, stage, loaded, overflow);
}
#endif

// Tensor cores truncate floats to tf32, which would bias every sum, so they are rounded first. If they are split, the
// remainders go to `low`, and one rounded factor suffices: it gives the dropped term a random sign.
// A work-item handles the pieces that it loaded, so no barrier comes before this.
INLINE void $round_@(const $Args* args, local uint4* stage, local uint4* low, const bool rounded) {
    UNROLL for (int r = 0; r < ROUNDS(@_ROWS); r++) {
        const int line = r * LINES + DIV(ITEM, PIECES), slot = SLOT(line, MOD(ITEM, PIECES));
        if (@_ROWS % LINES && line >= @_ROWS) continue;
        const uint4 x = stage[slot], high = (x + (rounded ? 0x1000u : 0u)) & 0xffffe000u;
        if (!SPLIT_FACTORS) stage[slot] = rounded_to_tf32(x);
        if (SPLIT_FACTORS && rounded) stage[slot] = high;
        if (SPLIT_FACTORS) low[slot] = as_uint4(as_float4(x) - as_float4(high)) + (rounded ? 0u : 0x1000u);
    }
}
