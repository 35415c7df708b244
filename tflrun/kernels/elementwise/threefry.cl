// Threefry2x32-20 with the key x0 and the counter x1.
const uint2 key = as_uint2(x0);
const uint keys[] = {key.x, key.y, key.x ^ key.y ^ 0x1BD11BDAu}, rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
uint2 c = as_uint2(x1) + key;
UNROLL for (int i = 1; i <= 20; i++) {
    c.x += c.y;
    c.y = rotate(c.y, rotations[(i - 1) % 8]) ^ c.x;
    if (i % 4 == 0) c += (uint2)(keys[i / 4 % 3], keys[(i / 4 + 1) % 3] + i / 4);
}
return as_ulong(c);
