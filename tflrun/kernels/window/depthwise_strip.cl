// A work-item computes four channels of STRIP pixels, one below the other, with its weights in registers. The three
// taps of each input line are regrouped into one word for each channel, which then serves up to three outputs.
//
// The code around it gives the channel `col`, the output's row `first`, and how many `pixels` of the strip are wanted;
// and the macros BEFORE_TAPS and READ_TAP(line, i), which is a word of four channels.
#define LINES ((STRIP - 1) * LINE_STRIDE + 3)
uint4 w[3 * TERMS];
UNROLL for (int i = 0; i < 3 * TERMS; i++) w[i] = filters(i, col);
const int4 initial = filter_bias(0, col);
BEFORE_TAPS;

uint taps[LINES][3];
UNROLL for (int line = 0; line < LINES; line++) UNROLL for (int i = 0; i < 3; i++) taps[line][i] = READ_TAP(line, i);
uint4 lines[LINES];
UNROLL for (int line = 0; line < LINES; line++) {
    const uint last = taps[line][2];
    const uint front = pick_bytes(taps[line][0], taps[line][1], 0x5140);
    const uint back = pick_bytes(taps[line][0], taps[line][1], 0x7362);
    lines[line] = (uint4)(pick_bytes(front, last, 0x4410), pick_bytes(front, last, 0x5532),
                          pick_bytes(back, last, 0x6610), pick_bytes(back, last, 0x7732));
}
#define DOT CAT(dot_, BYTE)
OPERANDS fetched[STRIP];
UNROLL for (int r = 0; r < STRIP; r++)
    FETCH(first + (HEIGHT % STRIP ? MIN(r, MAX(pixels - 1, 0)) : r) * WIDTH, col, fetched + r);
UNROLL for (int r = 0; r < STRIP; r++) {
    int4 sum = initial;
    UNROLL for (int i = 0; i < 3 * TERMS; i++) {
        const uint4 a = lines[r * LINE_STRIDE + i % 3];
        sum = (int4)(DOT(a.x, w[i].x, sum.x), DOT(a.y, w[i].y, sum.y),
                     DOT(a.z, w[i].z, sum.z), DOT(a.w, w[i].w, sum.w));
    }
    if ((HEIGHT % STRIP ? r : 0) < pixels) FINISH(first + r * WIDTH, col, fetched + r, sum);
}
