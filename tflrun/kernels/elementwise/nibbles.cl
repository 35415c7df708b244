// 8 or 16 integers of four bits as bytes, a word at a time: a GPU would shift each byte on its own.
// 30 times a nibble's sign bit fills the high half of its byte.
#define WIDEN(nibbles) (((nibbles) & 0x0f0f0f0f) + (SIGNED ? ((nibbles) & 0x08080808) * 30 : 0))
#define SPREAD(word) pick_bytes(WIDEN(word), WIDEN((word) >> 4), 0x5140), pick_bytes(WIDEN(word), WIDEN((word) >> 4), 0x7362)
#if V == 8
const uint word = as_uint(raw(0, DIV(row * ROW + col, 2)));
return AS(VEC(T), (uint2)(SPREAD(word)));
#else
const uint2 words = as_uint2(raw(0, DIV(row * ROW + col, 2)));
return AS(VEC(T), (uint4)(SPREAD(words.x), SPREAD(words.y)));
#endif
#undef WIDEN
#undef SPREAD
