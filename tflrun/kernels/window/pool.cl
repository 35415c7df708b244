// Combines the pixels of a window that lie inside the input, and for an average divides by their number.
VEC(T) result = (VEC(T))initial;
int count = 0;
LOOP for (int t = 0; t < TAPS; t++) {
    if (!TAP_INSIDE(row, t)) continue;
    const VEC(T) a = result, b = CONVERT(VEC(T), x(TAP_ROW(row, t), col));
    result = COMBINE;
    count++;
}
return CONCLUDE;
