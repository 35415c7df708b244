float sum = 0;
ROLLED for (int block = 0; block < DEPTH / BLOCK; block++) {
    int whole = 0;
    ROLLED for (int k = block * BLOCK; k < (block + 1) * BLOCK; k++) whole += x(row, k) * weights(col, k);
    sum += whole * scales(col, block);
}
return sum;
