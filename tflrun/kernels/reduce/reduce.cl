// LANES work-items share each vector of results: each combines every LANES-th element, then a tree reduction follows.
// Neighbouring work-items read neighbouring memory: along the reduction if it is the last axis, else across it.
#define SPAN (WG / LANES)
#define STEP (INNER == 1 ? 1 : SPAN)
const int lane = INNER == 1 ? MOD(LID, LANES) : DIV(LID, SPAN);
const int item = tile * SPAN + (INNER == 1 ? DIV(LID, LANES) : MOD(LID, SPAN));
const int outer = DIV(item, INNER / V), inner = MOD(item, INNER / V) * V;
local VEC(T)* const partials = (local VEC(T)*)scratch;

VEC(T) a = (VEC(T))initial;
if (outer < OUTER) {
    ROLLED for (int first = lane; first < LENGTH; first += BATCH * LANES) {
        VEC(T) loaded[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int r = first + i * LANES;
            loaded[i] = (VEC(T))initial;
            if (r < LENGTH) loaded[i] = INNER == 1 ? x(outer, r) : x(outer * LENGTH + r, inner);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const VEC(T) b = loaded[i];
            a = COMBINE;
        }
    }
}
UNROLL for (int left = LANES; left > 1; left = CEIL_DIV(left, 4)) {
    const int active = CEIL_DIV(left, 4);
    if (lane >= active && lane < left) partials[LID] = a;
    SYNC();
    UNROLL for (int other = active; other < left; other += active) {
        if (lane >= active) break;
        const VEC(T) b = partials[LID + other * STEP];
        a = COMBINE;
    }
}
if (lane == 0 && outer < OUTER) STORE(outer, inner, a);
#undef SPAN
#undef STEP
