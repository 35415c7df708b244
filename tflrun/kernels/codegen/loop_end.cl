// The last step of an iteration in the persistent kernel. It waits for all others, clears their counters, and leaves
// the verdict beside its own counter, which goes on counting iterations.
typedef struct {
    Waiter waiter;
    global uchar* p0;
} $Args;

INLINE void $body(const $Args* args, const int tile, local uint4* scratch) {
    AWAIT();
    global uint* const counters = args->waiter.counters + WORDS_APART;
    for (int step = LID; step < STEPS_OF_LOOP; step += WG) counters[step * WORDS_APART] = 0;
    if (LID == 0) counters[STEPS_OF_LOOP * WORDS_APART + 1] = goes_on(args->p0);
}
