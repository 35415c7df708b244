// x0 to the power of x1, by squaring. It wraps around.
if (x1 < 0) return fail(flag);
uint result = 1, square = x0;
for (int rest = x1; rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
return result;
