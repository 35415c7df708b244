// The block shape and margins come from memory, so every step is checked and nothing can overflow.
const int old_sizes[] = {OLD_SIZES}, new_sizes[] = {NEW_SIZES};
int rest = row, index[AXES];
UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
    index[axis] = MOD(rest, new_sizes[axis]);
    rest = DIV(rest, new_sizes[axis]);
}
const int plane = MOD(rest, PLANES), batch = DIV(rest, PLANES);
int phase = DIV(batch, OLD_BATCH), pixel = 0, pixels = 1;
long source_batch = TO_BATCH ? MOD(batch, OLD_BATCH) : batch, batch_step = NEW_BATCH;
UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
    const int size = block(0, axis), margin = margins(axis, 0);
    if (size < 1 || margin < 0) return (VEC(T))fill;
#if TO_BATCH
    const long position = (long)index[axis] * size + MOD(phase, size) - margin;
    phase = DIV(phase, size);
#else
    const uint uncropped = (uint)index[axis] + (uint)margin;
    const long position = uncropped / (uint)size;
    source_batch += uncropped % (uint)size * batch_step;
    batch_step *= size;
    if (batch_step > OLD_BATCH) return (VEC(T))fill;
#endif
    if (position < 0 || position >= old_sizes[axis]) return (VEC(T))fill;
    pixel += (int)position * pixels;
    pixels *= old_sizes[axis];
}
return x(((int)source_batch * PLANES + plane) * pixels + pixel, col);
