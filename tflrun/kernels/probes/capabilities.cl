// Uses each claimed capability. All is well if every work-item stores 42.
kernel __attribute__((reqd_work_group_size(WG, 1, 1))) void probe(global uint* results) {
    int answer = dot_uchar(0x01020304, 0x01010101, 32);
#if HAS_SUB_GROUPS
    answer += popcount(SUB_GROUP_SIZE) != 1 || get_sub_group_local_id() != MOD(LID, SUB_GROUP_SIZE);
    answer += exchange((float)LID, SUB_GROUP_SIZE / 2) != (LID ^ SUB_GROUP_SIZE / 2);
#endif
#if HAS_MMA
    answer += mma_uchar((RowFragment)0x01010101, columns_of_ones(), (int4)0).w - 32;
#endif
#if HAS_VNNI
    if (!processor_has_vnni()) return;
    answer += dot_bytes((int16)0x01010180, (int16)0x010101ff, (int16)125).sf;
#endif
#if LARGE_VECTORS
    SCRATCH(LARGE_VECTORS);
    local uint4* const ones = scratch + LARGE_VECTORS - WG - (uint)(ulong)(scratch + LARGE_VECTORS) % 1024 / 16;
    ones[LID] = 0x01010101;
    publish_to_tensor_cores();
    SYNC();
    answer += ones[WG - 1 - LID].x != 0x01010101;
#if HAS_WGMMA
    TARGET_HOPPER();
    int a, b, c, d;
    __asm__ volatile("{ wgmma.fence.sync.aligned;"
                     "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3}, %4, %4, 0;"
                     "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(matrix_descriptor(ones, 4)) : "memory");
    answer += a + d - 64;
#endif
#endif
#if HAS_PERSISTENT
    results[LID] = 0;
    count_release(results + LID);
    spin_until(results + LID, 1);
    full_fence();
    answer += count_acquire(results + LID) - 1;
#endif
    results[LID] = answer;
}

kernel void count_up(global uint* number) { *number += 1; }
