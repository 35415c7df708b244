// Greedy suppression, with one candidate for each work-item at a time. Each is tested against the earlier picks; then
// the first survivor becomes the next pick and the others are tested against it. A key whose upper half is 0 is empty.
local int* const firsts = (local int*)scratch;  // for each pick, the candidate that became it
local float4* const picks = (local float4*)scratch + CEIL_DIV(WANTED, 4);
for (int p = LID; p < WANTED; p += WG) firsts[p] = INT_MAX;
SYNC();

int count = 0;
ROLLED for (int start = 0; start < LENGTH && count < WANTED && keys(tile, start) >> 32; start += WG) {
    const int place = MIN(start + LID, LENGTH - 1);
    const ulong key = keys(tile, place);
    const float4 box = boxes(tile, place * 4);
    bool standing = start + LID < LENGTH && key >> 32;
    for (int p = 0; p < count && standing; p++) standing = !(overlap(picks[p], box) > threshold);
    ROLLED for (; count < WANTED; count++) {
        if (standing) atomic_min(firsts + count, place);
        SYNC();
        const int first = firsts[count];
        if (standing && place == first) {
            picks[count] = box;
            STORE(tile, count, key);
        }
        SYNC();
        if (first == INT_MAX) break;
        standing = standing && place != first && !(overlap(picks[count], box) > threshold);
    }
}
for (int rest = count + LID; rest < WANTED; rest += WG) STORE(tile, rest, 0xffffffffu);
