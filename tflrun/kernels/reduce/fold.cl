// One work-item combines a whole reduction, in blocks, so that the rounding error of a long float sum stays small.
VEC(T) total = (VEC(T))initial;
ROLLED for (int first = 0; first < LENGTH; first += BLOCK) {
    VEC(T) block = (VEC(T))initial;
    LOOP for (int r = first; r < first + MIN(BLOCK, LENGTH - first); r++) {
        const VEC(T) a = block, b = INNER == 1 ? x(row, r) : x(row * LENGTH + r, col);
        block = COMBINE;
    }
    const VEC(T) a = total, b = block;
    total = BLOCK == LENGTH ? block : COMBINE;
}
return total;
