// The persistent kernel: one launch for many steps. Work-groups draw tiles by ticket, in topological order.
// A tile waits only for steps with lower tickets, and whoever holds a ticket is already running, so some tile can
// always finish, however few groups are resident.
//
// `tickets` has (record, tile) for each ticket. A record is: body, counter, the body's arguments, the number of
// waits, then (counter, tiles) for each. The first counter hands out tickets, the second counts groups that have
// left, and the others count the finished tiles of a step.
//
// When LOOPING, the tickets repeat, and those of an iteration wait until loop_end.cl has closed the one before. There
// are no more groups than an iteration has tickets, so none waits for an iteration beyond the first that is not run.

kernel __attribute__((reqd_work_group_size(WG, 1, 1))) void persistent(
    BUFFERS, global uint* counters, const global uint2* restrict tickets, const global uint* restrict records,
    global ulong* trace
#ifdef LOOPING
    , const uint most
#endif
) {
    SCRATCH(LOCAL_VECTORS);
    local uint drawn[2];
    if (LID == 0) drawn[0] = draw(counters);
    for (uint slot = 0, begun = 0;; slot ^= 1) {
        SYNC();
#ifdef LOOPING
        const uint iteration = drawn[slot] / TICKETS, ticket = drawn[slot] % TICKETS;
        if (iteration >= most) break;
        if (iteration > begun) {
            global uint* const closed = counters + (COUNTERS - 1) * COUNTER_WORDS;
            if (LID == 0) await_count(counters, closed, iteration);
            SYNC_ALL();
            if (!closed[1]) break;
            begun = iteration;
        }
#else
        const uint ticket = drawn[slot];
        if (ticket >= TICKETS) break;
#endif
        const uint2 entry = tickets[ticket];
        const global uint* const record = records + entry.x;
        const uint counter = record[1];
        TRACE(trace + 3 * ticket);
        switch (record[0]) { BODIES }  // each ends in SYNC_ALL: with a single one here, PoCL stores out of bounds
        if (LID == WG - 1) drawn[slot ^ 1] = draw(counters);
        if (LID == 0) count_release(counters + counter);
        TRACE(trace + 3 * ticket + 2);
    }
    // The last group to leave clears the counters for the next launch.
    SYNC();
    if (LID == 0) {
        full_fence();
        drawn[0] = atomic_inc(counters + COUNTER_WORDS);
        full_fence();
    }
    SYNC_ALL();
    if (drawn[0] == get_num_groups(0) - 1) {
        for (int i = LID; i < COUNTERS; i += WG) counters[i * COUNTER_WORDS] = 0;
        end_launch(counters);
    }
}
