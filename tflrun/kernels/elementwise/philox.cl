// Philox4x32-10 with the key x0 and the counter x2:x1. It gives the low or, if x3, the high half of the block.
uint2 key = as_uint2(x0);
uint4 c = (uint4)(as_uint2(x1), as_uint2(x2));
UNROLL for (int i = 0; i < 10; i++) {
    const uint2 factors = (uint2)(0xCD9E8D57u, 0xD2511F53u), high = mul_hi(c.zx, factors) ^ c.yw ^ key;
    c.yw = c.zx * factors;
    c.xz = high;
    key += (uint2)(0x9E3779B9u, 0xBB67AE85u);
}
return as_ulong(x3 ? c.zw : c.xy);
