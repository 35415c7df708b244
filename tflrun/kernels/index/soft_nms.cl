// Each iteration picks the best candidate and decays the scores of those that overlap it, itself too. Candidates load,
// WG at a time, only when they could be the best. Each belongs to one work-item, which keeps its priority (x) and its
// score (y) in `states`; NaN is out. The two differ only for scores below 0, which rise but keep their rank.
global float2* const states = (global float2*)state_memory;
global float4* const picks = (global float4*)pick_memory;
const float limit = thresholds(0, 0), least = thresholds(0, 1), sigma = thresholds(0, 2);
const float scale = sigma > 0 ? divide(-0.5f, sigma) : 0;
#define DECAY(state, own, pick)                               \
    {                                                         \
        const float share = overlap(own, pick);               \
        if (sigma > 0) state.y *= exp(scale * share * share); \
        if (share >= limit || state.y <= least) state.y = NAN; \
        state.x = MIN(state.x, state.y);                      \
    }
#define KEY(score, index) ((ulong)float_rank(score) << 32 | ~(uint)(index))

int count = 0, awake = 0;
ulong mine = 0;
bool going = true;
// One exit and no barrier in a branch: PoCL's compiler fails on more. No pragma: before `do`, it aborts Mesa's.
do {
    ulong best = mine;
    ACROSS_LANES(WG, ulong, best, max(a, b))
#if WG > 1
    barrier(CLK_GLOBAL_MEM_FENCE);
#endif
    if (awake < LENGTH && keys(0, awake) >> 32 > best >> 32) {
        const int place = awake + LID;
        if (place < LENGTH) {
            const uint rank = keys(0, place) >> 32;
            const float4 box = boxes(place, 0);
            float2 state = (float2)(rank ? ranked_float(rank) : NAN);
            for (int p = 0; p < count && !isnan(state.y); p++) DECAY(state, box, picks[p])
            states[place] = state;
            if (!isnan(state.y)) mine = max(mine, KEY(state.x, place));
        }
        awake += MIN(WG, LENGTH - awake);
    } else if (!best || !(keys(0, count) >> 32)) {
        going = false;
    } else {
        const int winner = (int)~(uint)best;
        const float4 pick = boxes(winner, 0);
        mine = 0;
        for (int place = LID; place < awake; place += WG) {
            float2 state = states[place];
            if (isnan(state.y)) continue;
            if (place == winner) {
                picks[count] = pick;
                STORE(0, count, KEY(state.y, ~(uint)keys(0, place)));
                state.x = state.y;
            }
            DECAY(state, boxes(place, 0), pick)
            states[place] = state;
            if (!isnan(state.y)) mine = max(mine, KEY(state.x, place));
        }
        going = ++count < MIN(WANTED, LENGTH);
    }
    SYNC();
} while (going);
for (int rest = count + LID; rest < WANTED; rest += WG) STORE(0, rest, 0xffffffffu);
#undef DECAY
#undef KEY
