// Eight binary searches go side by side. RUN is a power of two.
ROLLED for (int item = tile * SPAN + LID; item < MIN(tile * SPAN + SPAN, SIZE); item += WG) {
    const int row = DIV(item, COLUMNS), col = MOD(item, COLUMNS), first = col - MOD(col, (long)RUN * WAYS);
    const int length = MIN(COLUMNS - first, (long)RUN * WAYS);
    const T key = x(row, col);
    int rank = 0;
    ROLLED for (int way = 0; way < WAYS; way += 8) {
        int larger[8] = {0};
        ROLLED for (int step = RUN; step > 0; step >>= 1) {
            UNROLL for (int i = 0; i < 8; i++) {
                const int probe = (way + i) * RUN + larger[i] + step - 1;
                const bool ahead = x(row, first + MIN(probe, length - 1)) > key;
                if (ahead & (larger[i] < RUN) & (probe < length)) larger[i] += step;
            }
        }
        UNROLL for (int i = 0; i < 8; i++) rank += larger[i];
    }
    STORE(row, first + rank, key);
}
