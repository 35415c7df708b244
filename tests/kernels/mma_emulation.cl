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

// Fragments in registers pass between the lanes through local memory. The function is inlined: a static one would
// name `memory` itself after constant propagation, and PoCL would then share that between its threads.
#undef SCRATCH
#define SCRATCH(vectors) local uint4 memory[2 * WG + vectors]; local uint4* const scratch = memory + 2 * WG
#define WARP_MMA(type, a, b, sums) CAT(warp_mma_, type)(a, b, sums, scratch - 2 * WG)
#define DEFINE_WARP_MMA(type, sum)                                                                         \
    INLINE sum##4 warp_mma_##type(uint4 a, uint2 b, sum##4 c, local uint4* scratch) {                      \
        SYNC();                                                                                            \
        scratch[LID] = a, scratch[WG + LID] = b.xyxy;                                                      \
        SYNC();                                                                                            \
        sum sums[] = {c.s0, c.s1, c.s2, c.s3};                                                             \
        for (int i = 0; i < 4; i++) for (int k = 0; k < 4; k++) {                                          \
            const uint4 x = scratch[LID / 4 * 4 + k];                                                      \
            const uint4 w = scratch[WG + LID / 32 * 32 + (LID % 4 * 2 + i % 2) * 4 + k];                   \
            sums[i] = dot_##type(i < 2 ? x.s1 : x.s3, w.s1, dot_##type(i < 2 ? x.s0 : x.s2, w.s0, sums[i])); \
        }                                                                                                  \
        return (sum##4)(sums[0], sums[1], sums[2], sums[3]);                                               \
    }
DEFINE_WARP_MMA(char, int)
DEFINE_WARP_MMA(uchar, int)
DEFINE_WARP_MMA(ushort, float)
DEFINE_WARP_MMA(float, float)
#define multiply_floats(a, b, split, large, small) *(large) = WARP_MMA(float, a, b, *(large))
