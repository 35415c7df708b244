// Loads rows of q, k or v, whose name stands in place of the at sign, in 16-byte pieces. A spare piece after each row
// spreads the rows over all banks. What lies beyond the tensor becomes zeros.
INLINE void $load_@(const $Args* args, local uint4* tile, const int head_row, const int first) {
    UNROLL for (int r = 0; r < CEIL_DIV(@_ROWS * @_PIECES, WG); r++) {
        const int i = r * WG + LID;
        const int line = @_ASYNC ? DIV(i, @_PIECES) : MOD(i, @_ROWS);
        const int piece = @_ASYNC ? MOD(i, @_PIECES) : DIV(i, @_ROWS);
        if (@_ROWS * @_PIECES % WG && i >= @_ROWS * @_PIECES) continue;
        const int col = piece * (HALF ? 8 : 4);
        const bool present = first + line < @_LIMIT && (@_SIZE % 16 == 0 || col < @_SIZE);
#if @_ASYNC
        copy_async(tile + line * (@_PIECES + 1) + piece, @(head_row + first + line, col), present);
#else
        uint4 loaded = 0;
        if (present) loaded = as_uint4(@(head_row + first + line, col));
        tile[line * (@_PIECES + 1) + piece] = loaded;
#endif
    }
}
