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
#define WEIGHT unpacked[i * PITCH + d]
#else
#define WEIGHT AS(T, weights(MIN(first + i, last), d * PER_WORD))
#endif

// Inlined, these would have to share the registers with the epilogue.
#define DEFINE_MULTIPLY(name, count)                                                                              \
    __attribute__((noinline)) void name(const $Args* args, const local SUMS* packed, const local T* unpacked,     \
                                        const int first, const int last, SUMS* totals) {                          \
        _Pragma("OPENCL FP_CONTRACT ON")                                                                          \
        OUTER_PRODUCTS(SUMS, DOT, count, DEPTH / PER_WORD, packed[j * PITCH + d], WEIGHT)                         \
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < count; j++) totals[j * LANES + i] = sums[i][j]; \
    }
DEFINE_MULTIPLY($multiply, NV)
#if REST
DEFINE_MULTIPLY($multiply_rest, REST)
#endif
#undef DEFINE_MULTIPLY
#undef WEIGHT
#undef DOT
