// What intrinsics.cl promises of the tensor cores, in portable code, so that the kernels around them run anywhere.
typedef struct { const local uint* first; int pitch; } RowFragment;
typedef RowFragment ColumnFragment;
INLINE RowFragment load_rows(const local uint* first, int pitch) { return (RowFragment){first, pitch}; }
INLINE ColumnFragment load_columns(const local uint* first, int pitch) { return (RowFragment){first, pitch}; }
INLINE ColumnFragment columns_of_ones(void) { return (RowFragment){0, 0}; }
INLINE float to_tf32(float x) { return as_float((as_uint(x) + 0x1000) & 0xffffe000); }
#define DEFINE_MMA(type, sum)                                                                              \
    INLINE sum##4 mma_##type(RowFragment a, ColumnFragment b, sum##4 c) {                                  \
        sum sums[] = {c.s0, c.s1, c.s2, c.s3};                                                             \
        for (int i = 0; i < 4; i++) for (int k = 0; k < 8; k++) {                                          \
            const int row = (LID & 31) / 4 + i / 2 * 8, column = (LID & 3) * 2 + i % 2;                    \
            const uint weight = b.pitch ? b.first[column * b.pitch + k] : 0x01010101;                      \
            sums[i] = dot_##type(a.first[row * a.pitch + k], weight, sums[i]);                             \
        }                                                                                                  \
        return (sum##4)(sums[0], sums[1], sums[2], sums[3]);                                               \
    }
DEFINE_MMA(char, int)
DEFINE_MMA(uchar, int)
DEFINE_MMA(float, float)
