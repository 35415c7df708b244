// Bilinear blending of four corners (top left, top right, bottom left, bottom right) in vectors with the suffix n,
// given the constants of Bilinear.defines(). The order of the float operations is LiteRT's and decides the result.

#define BLEND(n, tl, tr, bl, br, y0, y1, x0, x1)                                                    \
    CONVERT(CAT(T, n), CAT(BLEND_, RULE)(n, CONVERT(CAT(WEIGHT, n), tl), CONVERT(CAT(WEIGHT, n), tr), \
                                         CONVERT(CAT(WEIGHT, n), bl), CONVERT(CAT(WEIGHT, n), br), y0, y1, x0, x1))

#define BLEND_REAL_FLOAT(n, tl, tr, bl, br, y0, y1, x0, x1) (tl * y0 * x0 + bl * y1 * x0 + tr * y0 * x1 + br * y1 * x1)
#define BLEND_REAL_UNSIGNED(n, tl, tr, bl, br, y0, y1, x0, x1) \
    (BLEND_REAL_FLOAT(n, tl, tr, bl, br, y0, y1, x0, x1) + 0.5f)
#define DOWN_REAL_FLOAT(n, top, bottom, y0, y1) (top * y0 + bottom * y1)

// Integers are exact in any order, so their blends across and down can be made apart.
#define BLEND_FIXED_UNSIGNED(n, tl, tr, bl, br, y0, y1, x0, x1) \
    DOWN_FIXED_UNSIGNED(n, tl * x0 + tr * x1, bl * x0 + br * x1, y0, y1)
#define BLEND_FIXED_SIGNED(n, tl, tr, bl, br, y0, y1, x0, x1) \
    DOWN_FIXED_SIGNED(n, tl * x0 + tr * x1, bl * x0 + br * x1, y0, y1)

#define FIXED_SUM(n, top, bottom, y0, y1) \
    (CONVERT(CAT(WIDE, n), top) * (WIDE)y0 + CONVERT(CAT(WIDE, n), bottom) * (WIDE)y1)
#define DOWN_FIXED_UNSIGNED(n, top, bottom, y0, y1) ((FIXED_SUM(n, top, bottom, y0, y1) + (1 << 19)) >> 20)
#define DOWN_FIXED_SIGNED(n, top, bottom, y0, y1) ROUND_SIGNED(FIXED_SUM(n, top, bottom, y0, y1))
#define ROUND_SIGNED(sum) ((sum + (sum >> (8 * (int)sizeof(WIDE) - 1)) + (1 << 19)) >> 20)
