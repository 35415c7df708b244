// Everything that goes beyond OpenCL C 1.2, each feature behind its capability.

// Four of the eight bytes of `a` and `b`, each named by a hexadecimal digit of `which`.
INLINE uint pick_bytes(uint a, uint b, uint which) {
    uint picked = 0;
#if HAS_PTX
    __asm__("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "r"(which));
#else
    UNROLL for (int i = 0; i < 4; i++)
        picked |= ((which >> 4 * i & 4 ? b : a) >> 8 * (which >> 4 * i & 3) & 0xff) << 8 * i;
#endif
    return picked;
}

// Four products of bytes added to a sum. The suffix names the type of the bytes of `a`; those of `b` are signed.
#if HAS_PTX
#define DEFINE_DOT(type, ptx)                                                                      \
    INLINE int dot_##type(uint a, uint b, int sum) {                                               \
        __asm__("dp4a." ptx ".s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));                      \
        return sum;                                                                                \
    }                                                                                              \
    /* Channel i of two pixels `x` and `y` times the low and the high half of weight i. */         \
    INLINE int4 dot_pair_##type(uint x, uint y, int4 w, int4 sum) {                                \
        int s0 = sum.s0, s1 = sum.s1, s2 = sum.s2, s3 = sum.s3;                                    \
        const uint front = pick_bytes(x, y, 0x5140), back = pick_bytes(x, y, 0x7362);              \
        __asm__("dp2a.lo.s32." ptx " %0, %1, %2, %0;" : "+r"(s0) : "r"(w.s0), "r"(front));         \
        __asm__("dp2a.hi.s32." ptx " %0, %1, %2, %0;" : "+r"(s1) : "r"(w.s1), "r"(front));         \
        __asm__("dp2a.lo.s32." ptx " %0, %1, %2, %0;" : "+r"(s2) : "r"(w.s2), "r"(back));          \
        __asm__("dp2a.hi.s32." ptx " %0, %1, %2, %0;" : "+r"(s3) : "r"(w.s3), "r"(back));          \
        return (int4)(s0, s1, s2, s3);                                                             \
    }
#elif HAS_INTEGER_DOT
#define PACKED_DOT_char dot_4x8packed_ss_int
#define PACKED_DOT_uchar dot_4x8packed_us_int
#define DEFINE_DOT(type, ptx) INLINE int dot_##type(uint a, uint b, int sum) { return sum + PACKED_DOT_##type(a, b); }
#else
#define DEFINE_DOT(type, ptx)                                                       \
    INLINE int dot_##type(uint a, uint b, int sum) {                                \
        const int4 p = convert_int4(as_##type##4(a)) * convert_int4(as_char4(b));   \
        return sum + p.s0 + p.s1 + p.s2 + p.s3;                                     \
    }
#endif
DEFINE_DOT(char, "s32")
DEFINE_DOT(uchar, "u32")

// The same in each lane of a CPU's vector, with the bytes of `a` unsigned. PoCL may compile for an older processor than
// it runs on, so the compiler's own builtin is not to be had.
#if HAS_VNNI
INLINE int16 dot_bytes(int16 a, int16 b, int16 sum) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE bool processor_has_vnni(void) {
    uint a = 7, b, c = 0, d;
    __asm__ volatile("cpuid" : "+a"(a), "=b"(b), "+c"(c), "=d"(d));
    return c >> 11 & 1;
}
#endif

INLINE float dot_float(uint a, uint b, float sum) {
#pragma OPENCL FP_CONTRACT ON
    return as_float(a) * as_float(b) + sum;
}

// Sums a float over each `lanes` neighbouring work-items and gives all of them the result. `lanes` is a power of two.
// The whole work-group must come here, with a float of `scratch` for each work-item.
#if HAS_PTX
#define SUB_GROUP_SIZE 32
// The value of the lane whose number differs in these bits.
INLINE float exchange(float x, int bits) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(bits));
    return x;
}
#elif HAS_SUB_GROUPS
#define SUB_GROUP_SIZE ((int)get_max_sub_group_size())
#define exchange(x, bits) sub_group_shuffle_xor(x, (uint)(bits))
#endif
#if HAS_PTX || HAS_SUB_GROUPS
INLINE float sum_lanes(float x, const int lanes, local uint4* scratch) {
    const int size = SUB_GROUP_SIZE;
    UNROLL for (int distance = lanes / 2; distance; distance /= 2) if (distance < size) x += exchange(x, distance);
    if (lanes <= size) return x;
    local float* const parts = (local float*)scratch + DIV(LID, lanes) * (lanes / size);
    SYNC();
    if (MOD(LID, size) == 0) parts[DIV(MOD(LID, lanes), size)] = x;
    SYNC();
    x = parts[0];
    UNROLL for (int part = 1; part < lanes / size; part++) x += parts[part];
    return x;
}
#define SUM_LANES(lanes, variable) variable = sum_lanes(variable, lanes, scratch);
#else
#define SUM_LANES(lanes, variable) ACROSS_LANES(lanes, float, variable, a + b)
#endif

// A warp multiplies 16 rows by 8 columns over 8 words of local memory, both operands with the words along a row.
// Lane l accumulates rows l / 4 and l / 4 + 8 in columns 2 * (l % 4) and the next. Each lane reads two
// neighbouring words: that permutes the reduction in the same way for both operands.
#if HAS_MMA && HAS_PTX
typedef uint4 RowFragment;
typedef uint2 ColumnFragment;

INLINE ColumnFragment load_columns(const local uint* first, int pitch) {
    return *(const local uint2*)(first + (LID & 31) / 4 * pitch + (LID & 3) * 2);
}

INLINE RowFragment load_rows(const local uint* first, int pitch) {
    return (uint4)(load_columns(first, pitch), load_columns(first + 8 * pitch, pitch));
}

INLINE ColumnFragment columns_of_ones(void) { return (uint2)0x01010101; }

#define DEFINE_MMA(type, sum, shape, types, reg)                                                       \
    INLINE sum##4 mma_##type(RowFragment a, ColumnFragment b, sum##4 c) {                              \
        sum c0 = c.s0, c1 = c.s1, c2 = c.s2, c3 = c.s3;                                                \
        __asm__ volatile("mma.sync.aligned." shape ".row.col." types                                       \
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                     : reg(c0), reg(c1), reg(c2), reg(c3)                                              \
                     : "r"(a.s0), "r"(a.s2), "r"(a.s1), "r"(a.s3), "r"(b.s0), "r"(b.s1));              \
        return (sum##4)(c0, c1, c2, c3);                                                               \
    }
DEFINE_MMA(char, int, "m16n8k32", "s32.s8.s8.s32", "+r")
DEFINE_MMA(uchar, int, "m16n8k32", "s32.u8.s8.s32", "+r")
DEFINE_MMA(float, float, "m16n8k8", "f32.tf32.tf32.f32", "+f")

INLINE float to_tf32(float x) {
    uint bits;
    __asm__("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return as_float(bits);
}
#endif

// ACROSS_LANES for up to 32 lanes, and for the whole work-group. With PTX they take float and float4.
#if HAS_PTX
INLINE float exchange_float(float x, const int bits) { return exchange(x, bits); }
INLINE float4 exchange_float4(float4 x, const int bits) {
    return (float4)(exchange(x.x, bits), exchange(x.y, bits), exchange(x.z, bits), exchange(x.w, bits));
}

#define ACROSS_WARP(lanes, type, variable, combine)                      \
    UNROLL for (int distance = lanes / 2; distance; distance /= 2) {     \
        const type a = variable, b = exchange_##type(variable, distance); \
        variable = combine;                                              \
    }
#define ACROSS_GROUP(type, variable, combine)                                \
    {                                                                        \
        ACROSS_WARP(32, type, variable, combine)                             \
        SYNC();                                                              \
        if (MOD(LID, 32) == 0) ((local type*)scratch)[DIV(LID, 32)] = variable; \
        SYNC();                                                              \
        variable = *(local type*)scratch;                                    \
        UNROLL for (int warp = 1; warp < WG / 32; warp++) {                  \
            const type a = variable, b = ((local type*)scratch)[warp];       \
            variable = combine;                                              \
        }                                                                    \
    }

// Of floats that are not negative, which order as their bits do.
INLINE float warp_maximum(float x) {
#if HAS_MMA
    uint bits = as_uint(x) & 0x7fffffff;
    __asm__ volatile("redux.sync.max.u32 %0, %0, -1;" : "+r"(bits));
    return as_float(bits);
#else
    ACROSS_WARP(32, float, x, fmax(a, b))
    return x;
#endif
}

// Correctly rounded for a float well inside the range of normal ones, without the branch of a division.
INLINE float quick_reciprocal(float x) {
    float rough;
    __asm__("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(x));
    return fma(fma(-x, rough, 1.0f), rough, rough);
}

// The compiler may not put off computing `x` until it is used.
INLINE uint computed(uint x) {
    __asm__ volatile("" : "+r"(x));
    return x;
}

// For a function that is seldom called, so that its code does not lie in the way.
#define SELDOM static __attribute__((noinline))
#define PREFETCH_L2(p) __asm__ volatile("prefetch.global.L2 [%0];" : : "l"(p))
#else
#define ACROSS_WARP(lanes, type, variable, combine) ACROSS_LANES(lanes, type, variable, combine)
#define ACROSS_GROUP(type, variable, combine) ACROSS_LANES(WG, type, variable, combine)
INLINE float quick_reciprocal(float x) { return divide(1.0f, x); }
INLINE uint computed(uint x) { return x; }
#define SELDOM INLINE
#define PREFETCH_L2(p) ((void)(p))
#endif

// Stores four bytes at any address, if `wanted`. All lanes of a warp come here, with neighbouring addresses. With PTX
// each stores the aligned word in which its address lies, so its last bytes are left to the next lane.
INLINE void store_across_lanes(uint word, global uchar* to, const bool wanted) {
#if HAS_PTX
    __asm__ volatile("{ .reg .b32 t; shfl.sync.up.b32 t, %0, 1, 0, -1; shf.l.wrap.b32 %0, t, %0, %1; }"
                     : "+r"(word) : "r"(8 * (uint)(size_t)to));
    if (wanted) *(global uint*)((size_t)to & ~3ul) = word;
#else
    if (wanted) vstore4(as_uchar4(word), 0, to);
#endif
}

// The work-group asks for `bytes` from `start` on to be brought into the L2 cache, and does not wait for them.
INLINE void prefetch_range(const global void* start, const int bytes) {
#if HAS_PTX && HAS_WGMMA
    const ulong aligned = (ulong)start & ~15ul;
    if (LID == WG - 32 && bytes > 0)
        __asm__ volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(aligned), "r"((bytes + 15) & ~15));
#elif HAS_PTX
    ROLLED for (int at = 128 * LID; at < bytes; at += 128 * WG) PREFETCH_L2((const global uchar*)start + at);
#endif
}

// Counters through which work-groups of one launch hand memory to each other. What a group wrote before
// `count_release` is visible to one that has seen the count through `count_acquire`.
#if HAS_PERSISTENT && HAS_PTX
INLINE uint count_acquire(global uint* counter) {
    uint count;
    __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

INLINE void count_release(global uint* counter) {
    __asm__ volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(counter) : "memory");
}

INLINE void full_fence(void) { __asm__ volatile("fence.acq_rel.gpu;" : : : "memory"); }

INLINE ulong nanoseconds(void) {
    ulong time;
    __asm__ volatile("mov.u64 %0, %%globaltimer;" : "=l"(time) : : "memory");
    return time;
}
#elif HAS_PERSISTENT
INLINE uint count_acquire(global uint* counter) { return __atomic_load_n(counter, __ATOMIC_ACQUIRE); }
INLINE void count_release(global uint* counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELEASE); }
INLINE void full_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
#endif

// Each acquiring load empties the compute unit's L1 cache, also for a work-group that is busy there. One fence after
// relaxed loads does so once. A last acquiring load cannot stand in for it: CUDA 13.0's ptxas drops one whose value is
// not used, and then leaves the function's other accesses without their memory descriptor.
#if HAS_PERSISTENT
INLINE void spin_until(global uint* counter, const uint count) {
#if HAS_ACQUIRE_FENCE
    for (uint seen = 0; seen < count;)
        __asm__ volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    __asm__ volatile("fence.acquire.gpu;" : : : "memory");
#else
    while (count_acquire(counter) < count) {}
#endif
}
#endif

// For a CPU's caches: an aligned store of what will not be read soon, and notice of a load, which may be anywhere.
#if HAS_PERSISTENT && !HAS_PTX
#define STREAM(x, p) __builtin_nontemporal_store(x, p)
#define END_STREAM() full_fence()
#define PREFETCH(p) __builtin_prefetch(p)
#else
#define STREAM(x, p) (*(p) = (x))
#define END_STREAM()
#define PREFETCH(p)
#endif

// int32 clamped to the range of a byte. Turing and later cards clamp and pack two in one instruction.
#define DEFINE_SATURATE(type, low, n)                                           \
    INLINE type##n saturate_##type##n(int##n x) {                               \
        return convert_##type##n(min(max(x, (int##n)low), (int##n)(low + 255))); \
    }
#if HAS_MMA && HAS_PTX
#define DEFINE_WIDE_SATURATE(type, low, ptx)                                          \
    INLINE type##4 saturate_##type##4(int4 x) {                                       \
        uint packed;                                                                  \
        __asm__("{ .reg .b32 t; cvt.pack.sat." ptx ".s32.b32 t, %4, %3, 0;"           \
                "  cvt.pack.sat." ptx ".s32.b32 %0, %2, %1, t; }"                     \
                : "=r"(packed) : "r"(x.s0), "r"(x.s1), "r"(x.s2), "r"(x.s3));         \
        return as_##type##4(packed);                                                  \
    }                                                                                 \
    INLINE type##8 saturate_##type##8(int8 x) { return (type##8)(saturate_##type##4(x.lo), saturate_##type##4(x.hi)); }
#else
#define DEFINE_WIDE_SATURATE(type, low, ptx) DEFINE_SATURATE(type, low, 4) DEFINE_SATURATE(type, low, 8)
#endif
#define DEFINE_SATURATES(type, low, ptx)                                                        \
    DEFINE_SATURATE(type, low, ) DEFINE_SATURATE(type, low, 2) DEFINE_SATURATE(type, low, 16) \
    DEFINE_WIDE_SATURATE(type, low, ptx)
DEFINE_SATURATES(uchar, 0, "u8")
DEFINE_SATURATES(char, -128, "s8")

// Unsigned bytes less 128.
#define DEFINE_FLIP(n, words, bits) \
    INLINE char##n flip_signs##n(uchar##n x) { return as_char##n((words)(as_##words(x) ^ (bits))); }
DEFINE_FLIP(, uchar, 0x80) DEFINE_FLIP(2, ushort, 0x8080) DEFINE_FLIP(4, uint, 0x80808080u)
DEFINE_FLIP(8, uint2, 0x80808080u) DEFINE_FLIP(16, uint4, 0x80808080u)
