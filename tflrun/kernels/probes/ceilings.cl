// The most that a device can do: copy memory, and multiply and add floats or bytes.

kernel void copy(const global uint4* from, global uint4* to) {
    const size_t first = get_global_id(0) * RUN;
    for (int i = 0; i < RUN; i++) to[first + i] = from[first + i];
}

// Each step does 8 independent operations, so that their latency is hidden.
#define SPIN(name, type, step)                                         \
    kernel void name(const global uint* from, global type* to) {       \
        const uint x = from[get_global_id(0)];                         \
        type sums[8], total = 0;                                       \
        UNROLL for (int j = 0; j < 8; j++) sums[j] = (type)j;          \
        _Pragma("unroll 8") for (int i = 0; i < STEPS; i++)            \
            UNROLL for (int j = 0; j < 8; j++) sums[j] = step;         \
        UNROLL for (int j = 0; j < 8; j++) total += sums[j];           \
        to[get_global_id(0)] = total;                                  \
    }

#pragma OPENCL FP_CONTRACT ON
SPIN(floats, FLOATS, sums[j] * 0.5f + (float)x)
#if HAS_MMA
SPIN(bytes, int4, mma_char((RowFragment)x, (ColumnFragment)x, sums[j]))
#else
SPIN(bytes, int, dot_char(x, sums[j], sums[j]))
#endif
