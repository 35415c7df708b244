// One work-item attends for one query, with an online softmax: the accumulators are rescaled when the maximum rises.
const int first_key = DIV(row, QUERIES * GROUP) * KEYS;
const int seen = CAUSAL ? MOD(row, QUERIES) + KEYS - QUERIES + 1 : KEYS;
float top = -FLT_MAX, sum = 0;
VEC(T) total = 0;
ROLLED for (int key = 0; key < seen; key++) {
    float score = 0;
    OVERLAPPED for (int i = 0; i < SIZE; i++) score += q(row, i) * k(first_key + key, i);
    score *= scale;
#if MASKED
    score += mask(row, key);
#endif
    const float higher = fmax(top, score), shrink = exp(top - higher), weight = exp(score - higher);
    sum = sum * shrink + weight;
    total = total * shrink + weight * v(first_key + key, col);
    top = higher;
}
return total / sum;
