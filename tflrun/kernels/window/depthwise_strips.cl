// A work-item computes four channels of STRIP pixels, one below the other, with its weights in registers. The three
// taps of each input line are regrouped into one word for each channel, which then serves up to three outputs.
#define LINES ((STRIP - 1) * STRIDE_Y + 3)
#define STRIPS CEIL_DIV(OUT_Y, STRIP)
const int wanted = tile * WG + LID, item = MIN(wanted, ITEMS - 1), column = DIV(item, CHANNELS / 4);
const int col = MOD(item, CHANNELS / 4) * 4, out_x = MOD(column, OUT_X);
const int out_y = MOD(DIV(column, OUT_X), STRIPS) * STRIP;
const int image = DIV(column, OUT_X * STRIPS), top = out_y * STRIDE_Y - BEFORE_Y, left = out_x * STRIDE_X - BEFORE_X;
uint4 w[3 * TERMS];
UNROLL for (int i = 0; i < 3 * TERMS; i++) w[i] = weights(i, col);
const int4 start = bias(0, col);
AWAIT();

uint taps[LINES][3];
UNROLL for (int line = 0; line < LINES; line++) UNROLL for (int i = 0; i < 3; i++) {
    taps[line][i] = padding;
    if (WITHIN(top + line, IN_Y) & WITHIN(left + i, IN_X))
        taps[line][i] = as_uint(x((image * IN_Y + top) * IN_X + left + (line * IN_X + i), col));
}
uint4 lines[LINES];
UNROLL for (int line = 0; line < LINES; line++) {
    const uint last = taps[line][2];
    const uint front = pick_bytes(taps[line][0], taps[line][1], 0x5140);
    const uint back = pick_bytes(taps[line][0], taps[line][1], 0x7362);
    lines[line] = (uint4)(pick_bytes(front, last, 0x4410), pick_bytes(front, last, 0x5532),
                          pick_bytes(back, last, 0x6610), pick_bytes(back, last, 0x7732));
}
#define DOT CAT(dot_, X)
const int first = (image * OUT_Y + out_y) * OUT_X + out_x;
OPERANDS operands[STRIP];
UNROLL for (int r = 0; r < STRIP; r++)
    FETCH(first + (OUT_Y % STRIP ? MIN(r, OUT_Y - 1 - out_y) : r) * OUT_X, col, operands + r);
UNROLL for (int r = 0; r < STRIP; r++) {
    int4 sum = start;
    UNROLL for (int i = 0; i < 3 * TERMS; i++) {
        const uint4 a = lines[r * STRIDE_Y + i % 3];
        sum = (int4)(DOT(a.x, w[i].x, sum.x), DOT(a.y, w[i].y, sum.y),
                     DOT(a.z, w[i].z, sum.z), DOT(a.w, w[i].w, sum.w));
    }
    if (wanted < ITEMS && (OUT_Y % STRIP == 0 || out_y + r < OUT_Y)) FINISH(first + r * OUT_X, col, operands + r, sum);
}
#undef LINES
#undef STRIPS
#undef DOT
