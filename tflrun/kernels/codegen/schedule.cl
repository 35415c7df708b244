// Which tickets a work-group of the persistent kernel gets. One of its work-items asks.
#define UNDECIDED 0

#if STATIC_SCHEDULE
// Tickets that are drawn as groups become free can put two tiles of a step on one compute unit, and none on the next.
// So the groups take turns, in the order in which the device has spread them. That is safe only once all are resident:
// if the last one arrives too late, all draw their tickets instead. Whoever decides first, decides for all. Meanwhile,
// the first HEAD_TICKETS are drawn.
#define IN_TURN 1
#define DRAWN 2
#define PATIENCE 16  // trips to memory

INLINE uint decide(global uint* counters) {
    global uint* const decision = counters + COUNTER_WORDS;
    ROLLED for (int trip = 0; trip < PATIENCE; trip++) {
        const uint found = count_relaxed(decision);
        if (found != UNDECIDED) return found;
    }
    const uint found = atomic_cmpxchg(decision, UNDECIDED, DRAWN);
    return found == UNDECIDED ? DRAWN : found;
}

INLINE uint next_ticket(global uint* counters, const uint last, uint* schedule) {
    if (*schedule == IN_TURN) return last + get_num_groups(0);
    if (*schedule == UNDECIDED) *schedule = decide(counters);
    return *schedule == IN_TURN ? HEAD_TICKETS + (uint)get_group_id(0) : atomic_inc(counters);
}

// Until there is a decision, each group has drawn once.
INLINE uint first_ticket(global uint* counters, uint* schedule) {
    const uint ticket = atomic_inc(counters);
    if (ticket == get_num_groups(0) - 1) atomic_cmpxchg(counters + COUNTER_WORDS, UNDECIDED, IN_TURN);
    if (ticket < HEAD_TICKETS) return ticket;
    *schedule = decide(counters);
    return *schedule == IN_TURN ? HEAD_TICKETS + (uint)get_group_id(0) : ticket;
}
#else
INLINE uint next_ticket(global uint* counters, const uint last, uint* schedule) { return draw(counters); }

INLINE uint first_ticket(global uint* counters, uint* schedule) { return draw(counters); }
#endif
