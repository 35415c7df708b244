// Band s is the output rows whose upper source row is s. A work-item loads the corners of its columns for DEPTH bands
// at once and blends all their rows from registers.
#define GROUPS CEIL_DIV(IN_Y, DEPTH)
#define PIECES (V / UNIT)
const int item = tile * WG + LID, col = MOD(item, OUT_X * CHANNELS / V) * V, group = DIV(item, OUT_X * CHANNELS / V);
const int image = DIV(group, GROUPS), first = MOD(group, GROUPS) * DEPTH;
if (image >= IMAGES) return;

CAT(T, UN) left[DEPTH + 1][PIECES], right[DEPTH + 1][PIECES];
int4 across[PIECES];
UNROLL for (int p = 0; p < PIECES; p++) across[p] = horizontal(DIV(col + p * UNIT, CHANNELS), 0);
UNROLL for (int p = 0; p < PIECES; p++) {
    const int top = (image * IN_Y + first) * IN_X, channel = MOD(col + p * UNIT, CHANNELS);
    UNROLL for (int s = 0; s <= DEPTH; s++) {
        left[s][p] = right[s][p] = 0;
        if (first + s < IN_Y) {
            left[s][p] = x(top + across[p].x + s * IN_X, channel);
            right[s][p] = x(top + across[p].y + s * IN_X, channel);
        }
    }
}

int y = bands[first];
UNROLL for (int s = 0; s < DEPTH; s++) {
    ROLLED for (const int end = bands[first + s + 1]; y < end; y++) {
        const int4 down = vertical(y, 0);
        // Both source rows can be the same one. Integer weights then add up; floats keep their order.
        const bool same = down.x == down.y;
        const WEIGHT y0 = FIXED_POINT && same ? down.z + down.w : AS(WEIGHT, down.z);
        const WEIGHT y1 = FIXED_POINT && same ? 0 : AS(WEIGHT, down.w);
        // A plain condition would become an index, and the corners would leave their registers.
        const union { uint bits; T mask; } upper = {!FIXED_POINT && same ? ~0u : 0};
        CAT(T, UN) pieces[PIECES];
        UNROLL for (int p = 0; p < PIECES; p++) {
            const CAT(T, UN) below_left = bitselect(left[s + 1][p], left[s][p], (CAT(T, UN))upper.mask);
            const CAT(T, UN) below_right = bitselect(right[s + 1][p], right[s][p], (CAT(T, UN))upper.mask);
            pieces[p] = BLEND(UN, left[s][p], right[s][p], below_left, below_right, y0, y1,
                              AS(WEIGHT, across[p].z), AS(WEIGHT, across[p].w));
        }
        STORE(image * OUT_Y + y, col, JOINED);
    }
}
#undef GROUPS
#undef PIECES
