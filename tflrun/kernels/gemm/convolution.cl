// One output of a convolution by the plain loop.
const int first = DIV(col, OUTPUTS) * CHANNELS;
T sum = 0;
for (int t = 0; t < TAPS; t++) {
    if (!TAP_INSIDE(row, t)) continue;
    for (int c = 0; c < CHANNELS; c++)
        sum += ((T)x(TAP_ROW(row, t), first + c) - input_zero) * ((T)weights(col, t * CHANNELS + c) - weight_zero);
}
return sum + bias(0, col);
