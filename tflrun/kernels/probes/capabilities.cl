// Uses each claimed capability. All is well if every work-item stores 42.
kernel __attribute__((reqd_work_group_size(WG, 1, 1))) void probe(global uint* results) {
    int answer = dot_uchar(0x01020304, 0x01010101, 32);
#if HAS_MMA
    answer += mma_uchar((RowFragment)0x01010101, columns_of_ones(), (int4)0).w - 32;
#endif
#if HAS_VNNI
    if (!processor_has_vnni()) return;
    answer += dot_bytes((int16)0x01010180, (int16)0x010101ff, (int16)125).sf;
#endif
#if HAS_PERSISTENT
    results[LID] = 0;
    count_release(results + LID);
    full_fence();
    answer += count_acquire(results + LID) - 1;
#endif
    results[LID] = answer;
}

kernel void count_up(global uint* number) { *number += 1; }
