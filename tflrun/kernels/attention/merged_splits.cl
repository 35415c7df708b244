// Each split's sums are relative to its own highest score.
VEC(T) parts[SPLITS], total = 0;
float2 found[SPLITS];
float top = -FLT_MAX, sum = 0;
UNROLL for (int i = 0; i < SPLITS; i++) {
    parts[i] = sums(row * SPLITS + i, col);
    found[i] = statistics(row * SPLITS + i, VALUE_SIZE);
    top = fmax(top, found[i].x);
}
UNROLL for (int i = 0; i < SPLITS; i++) {
    const float factor = exp(found[i].x - top);
    sum += factor * found[i].y;
    total += factor * parts[i];
}
return total * divide(1, sum);
