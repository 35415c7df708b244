// Neighbouring work-items take neighbouring columns. All loads of a work-item are in flight before its first store.
const int item = tile * WG + LID, col = MOD(item, LINE / V) * V, first = DIV(item, LINE / V) * DEPTH;
if (first >= LINES) return;

int places[V / UNIT];
UNROLL for (int p = 0; p < V / UNIT; p++)
    places[p] = offsets[DIV(col + p * UNIT, CHANNELS)] + MOD(col + p * UNIT, CHANNELS);

int4 entries[DEPTH];
UNROLL for (int j = 0; j < DEPTH; j++) entries[j] = lines(LINES % DEPTH ? MIN(first + j, LINES - 1) : first + j, 0);

VEC(T) results[DEPTH];
UNROLL for (int j = 0; j < DEPTH; j++) {
    PIECE pieces[V / UNIT];
    UNROLL for (int p = 0; p < V / UNIT; p++) {
        const int place = LIMIT ? entries[j].y + places[p] : places[p];
        pieces[p] = AS(PIECE, (CAT(T, UN))fill);
        if (!LIMIT || ((entries[j].x >= 0) & WITHIN(place, LIMIT))) pieces[p] = AS(PIECE, x(0, entries[j].x + place));
    }
    results[j] = JOINED;
}
UNROLL for (int j = 0; j < DEPTH; j++)
    UNROLL for (int copy = 0; copy < COPIES; copy++)
        if (LINES % DEPTH == 0 || first + j < LINES) STORE(entries[j].z + copy, col, results[j]);
