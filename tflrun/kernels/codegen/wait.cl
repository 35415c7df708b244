// What a body needs from the entry point around it: local memory, and a way to wait until its inputs are written.

#define SCRATCH(vectors) local uint4 scratch[vectors] __attribute__((aligned(128)))

#if TRACING
#define TRACE(slot) if (LID == 0) *(slot) = nanoseconds()
#else
#define TRACE(slot)
#endif

#if PERSISTENT
#if WG == 1
#define SYNC_ALL()
#else
#define SYNC_ALL() barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE)
#endif

typedef struct {
    const RECORDS uint* waits;
    global uint* counters;
    global ulong* trace;
    int local_id;
} Waiter;

#if WG == 1 && defined(__x86_64__)
// On a busy CPU the system takes a thread off its core for milliseconds, and all others then wait for its tile. So
// whenever a waiting thread finds that it lost its core, one thread stops drawing tickets, down to a single one.
// Beside the counter of tickets are the number of such losses and the time of the last.
#define LOSSES 1
#define LAST_LOSS 2
#define YIELD_CYCLES 600000ul  // of waiting, after which the core is offered to other threads
#define LOSS_CYCLES 3000000ul
#define CALM_CYCLES 1000000000ul  // without a loss, after which the next launch has all threads again

INLINE ulong cycles(void) {
    uint low, high;
    __asm__ volatile("rdtsc" : "=a"(low), "=d"(high));
    return (ulong)high << 32 | low;
}

INLINE void yield(void) {
#ifdef __linux__
    long sched_yield = 24;
    __asm__ volatile("syscall" : "+a"(sched_yield) : : "rcx", "r11", "memory");
#endif
}

INLINE void await_count(global uint* counters, global uint* counter, const uint count) {
    if (count_acquire(counter) >= count) return;
    bool lost = false;
    for (ulong first = cycles(), last = first; count_acquire(counter) < count;) {
        if (last - first > YIELD_CYCLES) yield();
        const ulong now = cycles();
        if (!lost && (long)(now - last) > LOSS_CYCLES) {
            lost = true;
            count_release(counters + LOSSES);
            *(volatile global ulong*)(counters + LAST_LOSS) = now;
        }
        last = now;
    }
}

// Each thread has two work-groups. The first of all never leaves, so every ticket is drawn.
INLINE uint draw(global uint* counters) {
    const uint group = get_group_id(0), losses = count_acquire(counters + LOSSES);
    return group && group + 2 * losses >= get_num_groups(0) ? UINT_MAX : atomic_inc(counters);
}

// From the counters of the last launch to those of this one.
INLINE void carry_over(global uint* from, global uint* to) {
    const ulong last = *(global ulong*)(from + LAST_LOSS);
    if (cycles() - last <= CALM_CYCLES) atomic_add(to + LOSSES, from[LOSSES]), *(global ulong*)(to + LAST_LOSS) = last;
    from[LOSSES] = 0;
}
#else
INLINE void await_count(global uint* counters, global uint* counter, const uint count) { spin_until(counter, count); }

INLINE uint draw(global uint* counters) { return atomic_inc(counters); }

INLINE void carry_over(global uint* from, global uint* to) {}
#endif

// The acquiring load and the barrier after it order the reads of the whole group behind the writers' release.
// That also keeps them from hitting cache lines left over from an earlier tenant of the same memory.
INLINE void await(const Waiter* waiter) {
    ROLLED for (int i = LID; i < waiter->waits[0]; i += WG) {
        global uint* const counter = waiter->counters + waiter->waits[1 + 2 * i];
        const uint tiles = waiter->waits[2 + 2 * i];
        await_count(waiter->counters, counter, tiles);
    }
    SYNC_ALL();
    TRACE(waiter->trace + 1);
}
#define AWAIT() await(&args->waiter)
// LID for a body that is inlined into the loop over tickets. The compiler cannot tell that it is the same for every
// tile, and so does not hold what follows from it in registers throughout the other bodies.
#define ITEM (args->waiter.local_id)
#else
typedef int Waiter;
#define AWAIT()
#define ITEM LID
#endif
