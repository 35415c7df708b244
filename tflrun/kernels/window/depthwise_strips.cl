// A strip for each work-item, with its taps from global memory.
#define STRIPS CEIL_DIV(OUT_Y, STRIP)
const int wanted = tile * WG + LID, item = MIN(wanted, ITEMS - 1), column = DIV(item, CHANNELS / 4);
const int col = MOD(item, CHANNELS / 4) * 4, out_x = MOD(column, OUT_X);
const int out_y = MOD(DIV(column, OUT_X), STRIPS) * STRIP;
const int image = DIV(column, OUT_X * STRIPS), top = out_y * STRIDE_Y - BEFORE_Y, left = out_x * STRIDE_X - BEFORE_X;
const int first = (image * OUT_Y + out_y) * OUT_X + out_x, pixels = wanted < ITEMS ? OUT_Y - out_y : 0;
#define BEFORE_TAPS AWAIT()
#define READ_TAP(line, i)                                   \
    (WITHIN(top + line, IN_Y) & WITHIN(left + i, IN_X)      \
         ? as_uint(x((image * IN_Y + top) * IN_X + left + (line * IN_X + i), col)) : border)
@STRIP@
