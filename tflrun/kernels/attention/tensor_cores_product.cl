// Adds the product of two fragments. `small` gets the small terms of split factors.
INLINE void $product(const uint4 a, const uint2 b, float4* large, float4* small) {
#if HALF
    *large = mma_ushort(a, b, *large);
#else
    multiply_floats(a, b, SPLIT_FACTORS, large, small);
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
