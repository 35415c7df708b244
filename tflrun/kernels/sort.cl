ROLLED for (int item = tile * SPAN + LID; item < MIN(tile * SPAN + SPAN, SIZE); item += WG) {
    const int row = DIV(item, INNER), col = MOD(item, INNER), first = row - MOD(row, LENGTH);
    const T key = x(row, col);
    int rank = 0;
    _Pragma("unroll 16") for (int other = 0; other < LENGTH; other++) rank += x(first + other, col) > key;
    STORE(first + rank, col, key);
}
