// What the CPU kernels share that keep a matrix's rows in the lanes of their vectors. A body defines LANES, and MR, the
// number of scalars that multiply each vector. These are macros because their operands are loads of the caller's.
#define FLOATS CAT(float, LANES)

// For the function around a register block. Inlined, it would have to share the registers with its caller. Clang halves
// the vectors of AVX-512 in a function that passes none.
#if WG == 1 && defined(__clang__) && defined(__x86_64__)
#define MICROKERNEL __attribute__((noinline, min_vector_width(512))) void
#else
#define MICROKERNEL __attribute__((noinline)) void
#endif

// The even or the odd lanes of two vectors. Clang makes one instruction only of its own builtin.
#ifdef __clang__
#define EVEN_4 0, 2, 4, 6
#define EVEN_8 EVEN_4, 8, 10, 12, 14
#define EVEN_16 EVEN_8, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD_4 1, 3, 5, 7
#define ODD_8 ODD_4, 9, 11, 13, 15
#define ODD_16 ODD_8, 17, 19, 21, 23, 25, 27, 29, 31
#define EVENS(type, a, b) __builtin_shufflevector(a, b, CAT(EVEN_, LANES))
#define ODDS(type, a, b) __builtin_shufflevector(a, b, CAT(ODD_, LANES))
#else
#define EVENS(type, a, b) (type)((a).even, (b).even)
#define ODDS(type, a, b) (type)((a).odd, (b).odd)
#endif

// A square of LANES vectors, in place: each round sorts the even lanes before the odd ones.
#define TRANSPOSE(type, square)                                                        \
    UNROLL for (int round_ = 1; round_ < LANES; round_ *= 2) {                         \
        type old_[LANES];                                                              \
        UNROLL for (int i_ = 0; i_ < LANES; i_++) old_[i_] = (square)[i_];             \
        UNROLL for (int i_ = 0; i_ < LANES; i_ += 2) {                                 \
            (square)[i_ / 2] = EVENS(type, old_[i_], old_[i_ + 1]);                    \
            (square)[(i_ + LANES) / 2] = ODDS(type, old_[i_], old_[i_ + 1]);           \
        }                                                                              \
    }

// Lane r of panel[c] becomes `element`, an expression of r and c that gives `width` columns: LANES or 1.
#define PACK_TRANSPOSED(type, panel, columns, width, element)                                           \
    ROLLED for (int c = 0; c < (columns); c += width) {                                                 \
        if (width == LANES) {                                                                           \
            CAT(type, LANES) square_[LANES];                                                            \
            UNROLL for (int r = 0; r < LANES; r++) square_[r] = element;                                \
            TRANSPOSE(CAT(type, LANES), square_)                                                        \
            UNROLL for (int i = 0; i < LANES; i++) (panel)[c + i] = square_[i];                         \
        } else {                                                                                        \
            for (int r = 0; r < LANES; r++) ((local type*)((panel) + c))[r] = ((CAT(type, LANES))(element)).s0; \
        }                                                                                               \
    }

// Stores the first `rows` lanes of the first `columns` of LANES vectors, each of which holds a column.
#define STORE_TRANSPOSED(vectors, row, col, rows, columns)                                                   \
    {                                                                                                        \
        union {                                                                                              \
            CAT(T, LANES) square[LANES];                                                                     \
            VEC(T) pieces[LANES][LANES / V];                                                                 \
        } block_;                                                                                            \
        UNROLL for (int i_ = 0; i_ < LANES; i_++) block_.square[i_] = (vectors)[i_];                         \
        TRANSPOSE(CAT(T, LANES), block_.square)                                                              \
        ROLLED for (int c_ = 0; c_ < (V == LANES ? V : MIN(LANES, columns)); c_ += V)                        \
            ROLLED for (int r_ = 0; r_ < MIN(LANES, rows); r_++) STORE((row) + r_, (col) + c_, block_.pieces[r_][c_ / V]); \
    }

// Declares sums[MR][count], and adds up `depth` outer products in them. `vector` is an expression of j and d, and
// `scalar` one of i and d. `also` is a statement for each d.
#define OUTER_PRODUCTS(type, multiply_add, count, depth, vector, scalar, also)                        \
    type sums[MR][count];                                                                             \
    UNROLL for (int i = 0; i < MR; i++) UNROLL for (int j = 0; j < count; j++) sums[i][j] = 0;        \
    ROLLED for (int d = 0; d < (depth); d++) {                                                        \
        also;                                                                                         \
        type vectors_[count];                                                                         \
        UNROLL for (int j = 0; j < count; j++) vectors_[j] = vector;                                  \
        UNROLL for (int i = 0; i < MR; i++) {                                                         \
            const type scalar_ = (type)(scalar);                                                      \
            UNROLL for (int j = 0; j < count; j++) sums[i][j] = multiply_add(vectors_[j], scalar_, sums[i][j]); \
        }                                                                                             \
    }
#define MULTIPLY_ADD(a, b, sum) ((a) * (b) + (sum))  // one instruction under FP_CONTRACT ON
