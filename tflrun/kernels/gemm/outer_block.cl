// MR rows of weights times `count` vectors of packed rows. A word is a float, or four bytes if INTEGER.
#define SUMS CAT(T, LANES)
#if INTEGER
#define DOT dot_bytes
#define WORDS_OF(load, row, col) \
    (int16)(as_int4(load(row, col)), as_int4(load(row, col + 16)), as_int4(load(row, col + 32)), as_int4(load(row, col + 48)))
#else
#define DOT MULTIPLY_ADD
#define WORDS_OF(load, row, col) load(row, col)
#endif
#if UNPACKS
#define WEIGHT_SPACE local
#define WEIGHT_PITCH PITCH
#define PREFETCH_NEXT(d)
#else
#define WEIGHT_SPACE global
#define WEIGHT_PITCH (DEPTH / PER_WORD)
#define PREFETCH_NEXT(d) PREFETCH(block + MR * WEIGHT_PITCH + (long)(d) * MR)
#endif

#define DEFINE_MULTIPLY(name, count)                                                                                   \
    MICROKERNEL name(const local SUMS* packed, const WEIGHT_SPACE T* block, SUMS* totals) {                            \
        _Pragma("OPENCL FP_CONTRACT ON")                                                                               \
        OUTER_PRODUCTS(SUMS, DOT, count, DEPTH / PER_WORD, (packed + j * PITCH)[d], (block + i * WEIGHT_PITCH)[d],     \
                       PREFETCH_NEXT(d))                                                                               \
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < count; j++) totals[j * LANES + i] = sums[i][j]; \
    }
DEFINE_MULTIPLY($multiply, NV)
#if REST
DEFINE_MULTIPLY($multiply_rest, REST)
#endif
#undef DEFINE_MULTIPLY
#undef WEIGHT_SPACE
#undef WEIGHT_PITCH
#undef PREFETCH_NEXT
#undef DOT
