// The twin of fixed_point.inverse_root, with e in the high half of a long and m in the low half.
if (x0 < 2) return INT_MAX;
const int pairs = (clz(x0) - 3) >> 1, e = pairs - 11;
const int halved = shift_round((pairs < 0 ? x0 >> 2 : x0 << 2 * pairs) >> 1, 1);
int root = 1 << 28;
for (int i = 0; i < 5; i++) {
    const int cube = convert_int_sat(64l * high_mul(high_mul(root, root), root));
    root = convert_int_sat(8l * (high_mul(3 << 27, root) - high_mul(halved, cube)));
}
return upsample(MIN(e, 0), (uint)high_mul(root, 1518500250) << MAX(e, 0));
