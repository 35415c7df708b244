// The twin of fixed_point.logarithm.
const int root_half = 1518500250, centre = 1805811301;
const int zeros = clz(x0) - 1, lower_zeros = clz(high_mul(x0, root_half)) - 1;
const int r = convert_int_sat(min(2l * high_mul(x0 << zeros, root_half), (long)x0 << lower_zeros));
const int power = max((11 - zeros) * (1 << 25) + (1 << 23), (12 - lower_zeros) * (1 << 25) - (1 << 23));
const int p = rhadd(r, centre), q = 2 * (r - centre), square = high_mul(q, q);
const int above = high_mul(q, r) + high_mul(high_mul(q, square), 117049297);
const int below = high_mul(p, 1057819769 + q + high_mul(127690142, square)) + high_mul(638450708, q);
return 2 * (high_mul(power, 1488522236) + high_mul(shift_round(above, 6), reciprocal(rhadd(below, INT_MAX))));
