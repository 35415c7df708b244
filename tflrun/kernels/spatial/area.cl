// A share of 0 marks a pixel that is not covered and may lie outside the input.
const int y = MOD(DIV(row, OUT_X), OUT_Y), across = MOD(row, OUT_X);
const int corner = (DIV(row, OUT_Y * OUT_X) * IN_Y + first_y[y]) * IN_X + first_x[across];
VEC(float) sum = 0;
for (int i = 0; i < REACH_Y && shares_y[y * REACH_Y + i] > 0; i++) {
    VEC(float) line = 0;
    for (int j = 0; j < REACH_X; j++) {
        const float share = shares_x[across * REACH_X + j];
        if (share > 0) line += CONVERT(VEC(float), x(corner + i * IN_X + j, col)) * share;
    }
    sum += line * shares_y[y * REACH_Y + i];
}
#if ROUNDED
return CAT(CAT(convert_, VEC(T)), _sat_rte)(sum);
#else
return sum;
#endif
