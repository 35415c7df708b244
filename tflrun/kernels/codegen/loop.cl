// A loop in one work-group. Its tensors and weights stay in the cache of one compute unit.
#if WG == 1
#define MEET()
#else
#define MEET() barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE)
#endif

kernel __attribute__((reqd_work_group_size(WG, 1, 1))) void loop(BUFFERS, const uint most) {
    SCRATCH(LOCAL_VECTORS);
    ROLLED for (uint iteration = 0; iteration < most; iteration++) {
$steps
        MEET();
        const bool again = goes_on(PREDICATE);
        MEET();  // the next iteration overwrites the predicate
        if (!again) break;
    }
}
