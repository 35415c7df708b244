// A piece of the patches (X) or the weights (W), whose letter stands in place of the at sign, read through registers.
// It is not yet rounded to float16. Beyond the reduction it is zero, and outside the input it is `padding`.
INLINE @_PIECE $read_@(const $Args* args, const int row, const int group, const int k, const bool wanted,
                       const uint padding) {
    @_WORDS vectors[PER_PIECE / @_WIDTH];
    UNROLL for (int i = 0; i < PER_PIECE / @_WIDTH; i++) {
        const int at = k + i * @_WIDTH;
        vectors[i] = wanted && IN_DEPTH(at) && @_FILLS ? (@_WORDS)(@_LANE)padding : (@_WORDS)0;
#if @_GATHERED  // many narrow loads are made without a branch for each, so that they overlap
        const @_WORDS found = wanted ? AS(@_WORDS, @_READ_CLAMPED(row, MIN(at, DEPTH - @_WIDTH))) : (@_WORDS)0;
        if (IN_DEPTH(at) & @_INSIDE(row, MIN(at, DEPTH - @_WIDTH))) vectors[i] = found;
#else
        if (wanted && IN_DEPTH(at) && @_INSIDE(row, at)) vectors[i] = AS(@_WORDS, @_READ(row, at));
#endif
    }
    return @_JOINED(vectors);
}
