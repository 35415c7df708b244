// What the pipelined matrix product and attention need of NVIDIA's cards, each part behind its capability.

#if HAS_MMA && HAS_PTX
#define LOCAL_ADDRESS(pointer) ((uint)(ulong)(pointer))

// Copies 16 bytes to local memory in the background, or fills them with zeros if they are not `present`.
// A work-item commits its copies in groups, and can wait until only some of its latest groups are pending.
INLINE void copy_async(local uint4* sink, ulong address, bool present) {
    __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     : : "r"(LOCAL_ADDRESS(sink)), "l"(address), "r"(present ? 16 : 0));
}
INLINE void commit_copies(void) { __asm__ volatile("cp.async.commit_group;"); }
#define WAIT_FOR_COPIES(pending) __asm__ volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory")

// Four matrices of 8 rows of 16 bytes. Lane l names row l % 8 of matrix l / 8, and gets a word of row l / 4 of each.
#define DEFINE_LOAD_MATRICES(name, variant)                                                            \
    INLINE uint4 name(const local uint4* row) {                                                        \
        uint a, b, c, d;                                                                               \
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                         : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(LOCAL_ADDRESS(row)));              \
        return (uint4)(a, b, c, d);                                                                    \
    }
DEFINE_LOAD_MATRICES(load_matrices, "")
DEFINE_LOAD_MATRICES(load_transposed, ".trans")
DEFINE_MMA(ushort, float, "m16n8k16", "f32.f16.f16.f32", "+f")
#define WARP_MMA(type, a, b, sums) CAT(mma_, type)(a, b, sums)  // on fragments in registers

INLINE uint4 rounded_to_tf32(uint4 bits) {
    const float4 x = as_float4(bits);
    return as_uint4((float4)(to_tf32(x.x), to_tf32(x.y), to_tf32(x.z), to_tf32(x.w)));
}

// Adds the product of two float32 fragments. That of split factors has a large term and two small ones: `a` is rounded
// to tf32, `b` is truncated by the tensor cores, and the remainders are exact.
INLINE void multiply_floats(const uint4 a, const uint2 b, const bool split, float4* large, float4* small) {
    if (split) {
        const uint4 high = (a + 0x1000u) & 0xffffe000u;
        *small = mma_float(as_uint4(as_float4(a) - as_float4(high)), b, *small);
        *small = mma_float(high, as_uint2(as_float2(b) - as_float2(b & 0xffffe000u)) + 0x1000u, *small);
        *large = mma_float(high, b, *large);
    } else {
        *large = mma_float(rounded_to_tf32(a), rounded_to_tf32(b.xyxy).lo, *large);
    }
}

INLINE uint pack_halves(float2 x) {
    uint packed;
    __asm__("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(x.y), "f"(x.x));
    return packed;
}

INLINE float fast_exp2(float x) {
    __asm__("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// How many of `expected` work-groups have arrived before. The last one sees all that they wrote, and resets the count.
INLINE uint count_arrival(global uint* counter, uint expected) {
    uint before;
    __asm__ volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before) : "l"(counter), "r"(expected - 1) : "memory");
    return before;
}
#else
#define commit_copies()
#define WAIT_FOR_COPIES(pending)
#define rounded_to_tf32(bits) (bits)
#endif

#if HAS_WGMMA
// No build option selects this target, and at file scope the directive is a syntax error.
#define TARGET_HOPPER() __asm__ volatile(".target sm_90a")

// Describes swizzled rows of 8 or 4 pieces, aligned to 8 rows. Adding 1 moves it on by a piece.
INLINE ulong matrix_descriptor(const local uint4* first, int pieces) {
    const ulong swizzle = pieces == 8 ? 1 : 2;
    return (LOCAL_ADDRESS(first) & 0x3ffff) >> 4 | 1ul << 16 | (ulong)(8 * pieces) << 32 | swizzle << 62;
}

// Before the barrier after which wgmma reads what this work-item has put in local memory.
INLINE void publish_to_tensor_cores(void) { __asm__ volatile("fence.proxy.async.shared::cta;" : : : "memory"); }
#else
#define publish_to_tensor_cores()
#endif
