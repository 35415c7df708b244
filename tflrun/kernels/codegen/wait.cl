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
    const global uint* waits;
    global uint* counters;
    global ulong* trace;
    int local_id;
} Waiter;

INLINE void await_count(global uint* counter, const uint count) {
    while (count_acquire(counter) < count) {}
}

// The acquiring load and the barrier after it order the reads of the whole group behind the writers' release.
// That also keeps them from hitting cache lines left over from an earlier tenant of the same memory.
INLINE void await(const Waiter* waiter) {
    ROLLED for (int i = LID; i < waiter->waits[0]; i += WG) {
        global uint* const counter = waiter->counters + waiter->waits[1 + 2 * i];
        const uint tiles = waiter->waits[2 + 2 * i];
        await_count(counter, tiles);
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
