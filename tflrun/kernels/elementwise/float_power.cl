// x0 to the power of x1. If x1 is all but a whole number above 0, it counts as that, and from 2 on the result is finite.
const float whole = rint(x1);
if (!(whole >= 1 && fabs(x1 - whole) < 1e-5f)) return pow(x0, x1);
if (whole == 1) return x0;
const float power = whole == 2 ? x0 * x0 : whole == 3 ? x0 * x0 * x0 : pow(x0, whole);
return CLAMP(power, -FLT_MAX, FLT_MAX);
