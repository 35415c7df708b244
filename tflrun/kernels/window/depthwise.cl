// Depthwise convolution of V channels of one pixel. The taps of a group are all loaded before any is used.
#pragma OPENCL FP_CONTRACT ON
VEC(T) sum = (VEC(T))0;
ROLLED for (int first = 0; first < TAPS; first += GROUP) {
    XW taps[GROUP];
    UNROLL for (int t = 0; t < GROUP; t++) {
        taps[t] = (XW)padding;
        if (TAP_INSIDE(row, first + t)) taps[t] = AS(XW, x(TAP_ROW(row, first + t), col));
    }
#if PAIRED
    UNROLL for (int t = 0; t < TAPS; t += 2)
        sum = CAT(dot_pair_, X)(taps[t], taps[MIN(t + 1, TAPS - 1)], weights(t / 2, col), sum);
#else
    UNROLL for (int t = 0; t < GROUP; t++)
        sum = (CONVERT(VEC(T), AS(VEC(X), taps[t])) - (T)OFFSET) * weights(first + t, col) + sum;
#endif
}
return sum + bias(0, col);
