// A work-item runs along one block of V neighbouring sums, from what the blocks before it add up to.
ROLLED for (int i = LID; i < MIN(SPAN, ITEMS - tile * SPAN); i += WG) {
    const int item = tile * SPAN + i, block = DIV(item, INNER / V), col = MOD(item, INNER / V) * V;
    const int start = MOD(block, BLOCKS) * BLOCK, count = MIN(BLOCK, LENGTH - start);
    const int first = DIV(block, BLOCKS) * LENGTH + start;
    VEC(T) total = before(block, col);
    ROLLED for (int done = 0; done < count; done += 8) {
        VEC(T) loaded[8];
        UNROLL for (int j = 0; j < 8; j++) loaded[j] = x(first + MIN(done + j, count - 1), col);
        UNROLL for (int j = 0; j < 8; j++) {
            const VEC(T) next = total + loaded[j];
            if (done + j < count) STORE(first + done + j, col, EXCLUSIVE ? total : next);
            total = next;
        }
    }
}
