// MR rows of weights times `count` vectors of packed rows. The integer sums fill the registers, so the totals stay in memory.
#define DEFINE_MULTIPLY(name, count)                                                                              \
    MICROKERNEL name(const local int16* packed, const local int* words, const local float* factors, float16* totals) { \
        _Pragma("OPENCL FP_CONTRACT ON")                                                                          \
        UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < count; j++) totals[j * LANES + i] = 0;     \
        ROLLED for (int b = 0; b < BLOCKS; b++, packed += DEPTH / 4 / BLOCKS, words += DEPTH / 4 / BLOCKS) {      \
            OUTER_PRODUCTS(int16, dot_bytes, count, DEPTH / 4 / BLOCKS, (packed + j * PITCH)[d], (words + i * PITCH)[d], ) \
            UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < count; j++)                            \
                totals[j * LANES + i] = convert_float16(sums[i][j]) * factors[i * BLOCKS + b] + totals[j * LANES + i]; \
        }                                                                                                         \
    }
DEFINE_MULTIPLY($multiply, NV)
#if REST
DEFINE_MULTIPLY($multiply_rest, REST)
#endif
#undef DEFINE_MULTIPLY
