// Adds the product of two fragments. That of split float32 factors has a large term and two small ones: `a` is rounded
// to tf32, `b` is truncated by the tensor cores, and the remainders are exact.
INLINE void $product(const uint4 a, const uint2 b, float4* large, float4* small) {
#if HALF
    *large = mma_ushort(a, b, *large);
#elif SPLIT_FACTORS
    const uint4 high = (a + 0x1000u) & 0xffffe000u;
    *small = mma_float(as_uint4(as_float4(a) - as_float4(high)), b, *small);
    *small = mma_float(high, as_uint2(as_float2(b) - as_float2(b & 0xffffe000u)) + 0x1000u, *small);
    *large = mma_float(high, b, *large);
#else
    *large = mma_float(rounded_to_tf32(a), rounded_to_tf32(b.xyxy).lo, *large);
#endif
}

#if MASKED
// The mask for a key and the next. Beyond the tensor, any value will do.
INLINE float2 $mask_pair(const $Args* args, const int head, const int query, const int key) {
    const int row = head * QUERIES + MIN(query, QUERIES - 1);
#if KEYS % 2
    return (float2)(mask(row, MIN(key, KEYS - 1)), mask(row, MIN(key + 1, KEYS - 1)));
#else
    return mask(row, MIN(key, KEYS - 2));
#endif
}
#endif
