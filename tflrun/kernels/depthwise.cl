// Depthwise convolution of V channels of one pixel. The taps of a group are all loaded before any is used.
#pragma OPENCL FP_CONTRACT ON
VEC(T) sum = (VEC(T))0;
ROLLED for (int first = 0; first < TAPS; first += GROUP) {
    VEC(X) taps[GROUP];
    UNROLL for (int t = 0; t < GROUP; t++) {
        taps[t] = (VEC(X))zero;
        if (TAP_INSIDE(row, first + t)) taps[t] = x(TAP_ROW(row, first + t), col);
    }
    UNROLL for (int t = 0; t < GROUP; t++) {
#if PACKED
        sum = CAT(scale_bytes_, X)(as_uint(taps[t]), weights(first + t, col), sum);
#else
        sum = (CONVERT(VEC(T), taps[t]) - (T)OFFSET) * weights(first + t, col) + sum;
#endif
    }
}
return sum + bias(0, col);
