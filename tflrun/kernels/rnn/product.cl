// Products of a packed matrix with an operand that is padded with zeros to chunks of 16 bytes.
// ROOM is the address space of a sequence's arrays: local, or global if they do not fit there.
#if BYTES
typedef char $Element;
#define SUM int
#define CENTRED(sum, matrix, row, zero) ((sum) - (zero) * matrix##_sums(0, row))
#else
typedef float $Element;
#define SUM float
#define CENTRED(sum, matrix, row, zero) (sum)
#endif
#define CHUNK (16 / (int)sizeof($Element))
#define EACH(i, count) for (int i = LID; i < (count); i += WG)

// What the functions of a cell see.
#define CELL_PARAMETERS const $Args *args, const N *numbers
#define CELL args, numbers

// The operand's elements stand for scale * (element - zero). `$make_operand` changes only what is not 1 and 0.
typedef struct {
    float scale;
    int zero;
} $Scaling;

#if LANES > 1
#define MULTIPLY(matrix, rows, depth, zero, results)                                                           \
    ROLLED for (int panel = 0; panel < CEIL_DIV(rows, LANES); panel++) {                                       \
        CAT(SUM, LANES) sums[4] = {0, 0, 0, 0};                                                                \
        ROLLED for (int k = 0; k < (depth); k += 4) UNROLL for (int i = 0; i < 4; i++) sums[i] = $add_products( \
            operand[k + i], matrix(panel * CEIL_DIV(depth, CHUNK) * CHUNK + k + i, 0), sums[i]);               \
        const CAT(SUM, LANES) sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);                                 \
        STORE_ANYWHERE(LANES, CONVERT(CAT(N, LANES), CENTRED(sum, matrix, panel * LANES, zero)),               \
                       results + panel * LANES);                                                               \
    }

#if BYTES
INLINE CAT(int, LANES) $add_products(char x, CAT(char, LANES) w, CAT(int, LANES) sum) {
    return sum + CONVERT(CAT(int, LANES), w) * (int)x;
}
#else
INLINE CAT(float, LANES) $add_products(float x, CAT(float, LANES) w, CAT(float, LANES) sum) {
#pragma OPENCL FP_CONTRACT ON
    return w * x + sum;
}
#endif
#else
// A work-item has a row at a time, and its neighbours read the neighbouring chunks. Weights are prefetched by one
// iteration: within an iteration, NVIDIA's compiler would keep only two loads in flight.
#define MULTIPLY(matrix, rows, depth, zero, results)                                                                \
    {                                                                                                               \
        enum { CHUNKS = CEIL_DIV(depth, CHUNK), AHEAD = MIN(CHUNKS, 16) };                                          \
        uint4 next[AHEAD];                                                                                          \
        UNROLL for (int i = 0; i < AHEAD; i++) next[i] = as_uint4(matrix(i, 4 * MIN(LID, (rows) - 1)));             \
        ROLLED EACH(row, rows) {                                                                                    \
            CAT(SUM, 4) sums = 0;                                                                                   \
            ROLLED for (int k = 0; k < CHUNKS; k += AHEAD) {                                                        \
                const bool last = k + AHEAD >= CHUNKS;                                                              \
                const int next_k = last ? 0 : k + AHEAD, next_row = last ? MIN(row + WG, (rows) - 1) : row;         \
                UNROLL for (int i = 0; i < AHEAD; i++) {                                                            \
                    if (CHUNKS % AHEAD == 0 || k + i < CHUNKS) sums = $add_products(operand, k + i, next[i], sums); \
                    next[i] = as_uint4(matrix(MIN(next_k + i, CHUNKS - 1), 4 * next_row));                          \
                }                                                                                                   \
            }                                                                                                       \
            results[row] = CENTRED($total(sums), matrix, row, zero);                                                \
        }                                                                                                           \
    }

INLINE SUM $total(CAT(SUM, 4) sums) { return (sums.s0 + sums.s1) + (sums.s2 + sums.s3); }

INLINE CAT(SUM, 4) $add_products(const ROOM $Element* operand, int chunk, uint4 w, CAT(SUM, 4) sums) {
    const uint4 x = ((const ROOM uint4*)operand)[chunk];
#if BYTES
#define DOT(i) dot_char(x.i, w.i, sums.i)
#else
#define DOT(i) dot_float(x.i, w.i, sums.i)
#endif
    return (CAT(SUM, 4))(DOT(s0), DOT(s1), DOT(s2), DOT(s3));
#undef DOT
}
#endif
