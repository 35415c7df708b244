// After this pass a row holds COUNT interleaved transforms: term k of transform j is at k * COUNT + j.
#define COUNT (LENGTH / (DONE * RADIX))
const int k = DIV(col, COUNT), first = MOD(k, DONE) * RADIX * COUNT + MOD(col, COUNT);
float2 sum = as_float2(x(row, first));
UNROLL for (int r = 1; r < RADIX; r++) {
    const float2 term = as_float2(x(row, first + r * COUNT)), root = as_float2(roots[MOD((uint)r * k * COUNT, LENGTH)]);
    sum = fma(term.xx, root, fma(term.yy, (float2)(-root.y, root.x), sum));
}
return as_ulong(sum);
#undef COUNT
