// Band s lies between source rows s - 1 and s, both clamped, and has PERIOD output rows. With weights in sixteenths a
// sum fits 16 bits, so a word holds the sums for the even bytes of four columns, and another those for the odd ones.
// `horizontal` has for each output pixel its left source pixel, and (distance to the right one) << 8 | its weight.
#define GROUPS CEIL_DIV(IN_Y + 1, DEPTH)
#define PIECES (V / UNIT)
const int item = tile * WG + LID, col = MOD(item, OUT_X * CHANNELS / V) * V, group = DIV(item, OUT_X * CHANNELS / V);
const int image = DIV(group, GROUPS), first = MOD(group, GROUPS) * DEPTH - 1;
if (image >= IMAGES) return;

int2 across[PIECES];
UNROLL for (int p = 0; p < PIECES; p++) across[p] = horizontal(DIV(col + p * UNIT, CHANNELS), 0);
uint sums[DEPTH + 1][V / 4][2] = {{{0}}};
#if UNIT == 1
#define ADD_PIECE(s, p, left, right, w) \
    sums[s][p / 4][p % 2] += left * (16 - w << p % 4 / 2 * 16) + right * (w << p % 4 / 2 * 16);
#else
#define ADD_PIECE(s, p, left, right, w)                                                        \
    const union { VEC(T) bytes; uint words[V / 4]; } l = {left}, r = {right};                  \
    UNROLL for (int i = 0; i < V / 4; i++) UNROLL for (int odd = 0; odd < 2; odd++)            \
        sums[s][i][odd] = pick_bytes(l.words[i], 0, 0x4240 + odd * 0x101) * (16 - w)           \
                          + pick_bytes(r.words[i], 0, 0x4240 + odd * 0x101) * w;
#endif
#define BLEND_ACROSS(source_row)                                                               \
    UNROLL for (int p = 0; p < PIECES; p++) UNROLL for (int s = 0; s <= DEPTH; s++) {          \
        const int left = image * IN_Y * IN_X + across[p].x, right = left + (across[p].y >> 8); \
        const int channel = MOD(col + p * UNIT, CHANNELS), down = (source_row) * IN_X;         \
        const uint w = across[p].y & 0xff;                                                     \
        ADD_PIECE(s, p, x(left + down, channel), x(right + down, channel), w)                  \
    }
if (first >= 0 && first + DEPTH < IN_Y) {
    BLEND_ACROSS(first + s)  // at constant distances, which cost no address arithmetic
} else {
    BLEND_ACROSS(CLAMP(first + s, 0, IN_Y - 1))
}

const uint sixteenths[] = {SIXTEENTHS};
UNROLL for (int s = 0; s < DEPTH; s++) UNROLL for (int j = 0; j < PERIOD; j++) {
    const int y = (first + s) * PERIOD + FIRST_ROW + j;
    union { VEC(T) bytes; uint words[V / 4]; } result;
    UNROLL for (int i = 0; i < V / 4; i++) {
        uint blended[2];
        UNROLL for (int odd = 0; odd < 2; odd++)
            blended[odd] = sums[s][i][odd] * (16 - sixteenths[j]) + (sums[s + 1][i][odd] * sixteenths[j] + 0x00800080);
        result.words[i] = pick_bytes(blended[0], blended[1], 0x7351);
    }
    if (WITHIN(y, OUT_Y)) STORE(image * OUT_Y + y, col, result.bytes);
}
#undef GROUPS
#undef PIECES
#undef ADD_PIECE
#undef BLEND_ACROSS
