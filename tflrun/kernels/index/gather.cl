// Row `row` of the result is the row of x that the coordinates in row `row` of `indices` name.
const int lengths[] = {LENGTHS};
int source = 0;
UNROLL for (int axis = 0; axis < AXES; axis++) {
    const long index = indices(row, axis);
#if CHECKED
    if (index < 0 || index >= lengths[axis]) return (VEC(T))(T)fail(flag);
#endif
    source = source * lengths[axis] + (int)index;
}
return x(source, col);
