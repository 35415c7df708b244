// Greedy suppression as a merge of LISTS sorted lists. Each list shows its best box that no pick overlaps; the best
// of those is the next pick. A key whose upper half is 0 ends its list.
#define OWN (LISTS / WG)
local float4* const picks = (local float4*)((local ulong*)scratch + MAX(WG, 2));
ulong heads[OWN];
float4 head_boxes[OWN];
int places[OWN];
for (int i = 0; i < OWN; i++) {
    places[i] = tile * LENGTH;
    heads[i] = keys(places[i], i * WG + LID);
    head_boxes[i] = boxes(places[i], (i * WG + LID) * 4);
}

int count = 0;
ROLLED for (; count < WANTED; count++) {
    ulong best = 0;
    for (int i = 0; i < OWN; i++) best = MAX(best, heads[i]);
    ACROSS_LANES(WG, ulong, best, MAX(a, b))
    if (best >> 32 == 0) break;
    for (int i = 0; i < OWN; i++) {
        if (heads[i] != best) continue;
        picks[count] = head_boxes[i];
        STORE(tile, count, best);
    }
    SYNC();
    ROLLED for (int i = 0; i < OWN; i++) {
        bool beaten = heads[i] == best || overlap(picks[count], head_boxes[i]) > threshold;
        while (beaten && heads[i] >> 32) {
            heads[i] = 0;
            if (++places[i] == tile * LENGTH + LENGTH) break;
            heads[i] = keys(places[i], i * WG + LID);
            head_boxes[i] = boxes(places[i], (i * WG + LID) * 4);
            beaten = false;
            _Pragma("unroll 4") for (int p = 0; p <= count; p++) beaten |= overlap(picks[p], head_boxes[i]) > threshold;
        }
    }
}
for (int rest = count + LID; rest < WANTED; rest += WG) STORE(tile, rest, 0xffffffffu);
#undef OWN
