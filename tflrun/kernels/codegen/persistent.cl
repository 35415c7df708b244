// The persistent kernel: one launch for many steps. Work-groups draw tiles by ticket, in topological order.
// A tile waits only for steps with lower tickets, and whoever holds a ticket is already running, so some tile can
// always finish, however few groups are resident.
//
// `table` has a record for each step: the ticket behind its last, the record's length, body, counter, the body's
// arguments, the number of waits, then (counter, tiles) for each.
//
// `state` counts the groups that have arrived, and then has two sets of counters. Launches use them in turn, and each
// clears the other's. The first of a set hands out tickets, and the others count the finished tiles of a step.
//
// When LOOPING, the tickets repeat, and those of an iteration wait until loop_end.cl has closed the one before. There
// are no more groups than an iteration has tickets, so none waits for an iteration beyond the first that is not run.

kernel __attribute__((reqd_work_group_size(WG, 1, 1))) void persistent(
    BUFFERS, global uint* state, const global uint4* restrict table, global ulong* trace
#ifdef LOOPING
    , const uint most
#endif
) {
    SCRATCH(LOCAL_VECTORS);
    local uint arrival, drawn[2];
    const uint groups = get_num_groups(0);
    if (LID == WG - 1) arrival = atomic_inc(state);
#if LOCAL_TABLE
    local uint4 copied[TABLE_VECTORS];
    OVERLAPPED for (int i = LID; i < TABLE_VECTORS; i += WG) copied[i] = table[i];
    const local uint* const records = (const local uint*)copied;
#else
    const global uint* const records = (const global uint*)table;
#endif
    SYNC();
    const uint odd = arrival >= groups, rank = arrival - odd * groups;
    global uint* const counters = state + (1 + odd * COUNTERS) * COUNTER_WORDS;
    if (LID == WG - 1 && odd && rank == groups - 1) atomic_xchg(state, 0);
    if (rank == 0) {
        global uint* const others = state + (1 + !odd * COUNTERS) * COUNTER_WORDS;
        carry_over(others, counters);
        ROLLED for (int i = LID; i < COUNTERS; i += WG) others[i * COUNTER_WORDS] = 0;
    }
    if (LID == WG - 1) drawn[0] = draw(counters);

    for (uint slot = 0, begun = 0, at = 0, first = 0;; slot ^= 1) {
        SYNC();
#ifdef LOOPING
        const uint iteration = drawn[slot] / TICKETS, ticket = drawn[slot] % TICKETS;
        if (iteration >= most) break;
        if (iteration > begun) {
            global uint* const closed = counters + (COUNTERS - 1) * COUNTER_WORDS;
            if (LID == 0) await_count(counters, closed, iteration);
            SYNC_ALL();
            if (!closed[1]) break;
            begun = iteration, at = first = 0;
        }
#else
        const uint ticket = drawn[slot];
        if (ticket >= TICKETS) break;
#endif
        while (ticket >= records[at]) first = records[at], at += records[at + 1];
        const RECORDS uint* const record = records + at;
        TRACE(trace + 3 * ticket);
        switch (record[2]) { BODIES }  // each ends in SYNC_ALL: with a single one here, PoCL stores out of bounds
        if (LID == WG - 1) drawn[slot ^ 1] = draw(counters);
        if (LID == 0) count_release(counters + record[3]);
        TRACE(trace + 3 * ticket + 2);
    }
}
