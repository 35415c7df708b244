// Float softmax on a CPU. A row goes to local memory, where its vectors are aligned whatever its length.
#define VECTORS CEIL_DIV(COLUMNS, LANES)
local FLOATS* const vectors = (local FLOATS*)scratch;
local VEC(float)* const pieces = (local VEC(float)*)scratch;
const CAT(int, LANES) beyond = LANE_NUMBERS >= COLUMNS - (VECTORS - 1) * LANES;

ROLLED for (int row = tile * SPAN; row < MIN((tile + 1) * SPAN, ROWS); row++) {
    vectors[VECTORS - 1] = -INFINITY;
    for (int col = 0; col < COLUMNS; col += V) pieces[col / V] = x(row, col);
    FLOATS top = -FLT_MAX, sum = 0, lost = 0;  // by rounding, and added back with the next term
    for (int i = 0; i < VECTORS; i++) top = MAX(top, vectors[i]);
    ACROSS_VECTOR(FLOATS, LANES, top, MAX(a, b))
    for (int i = 0; i < VECTORS; i++) {
        vectors[i] = CAT(exponential, LANES)((vectors[i] - top) * beta);
        const FLOATS term = (i == VECTORS - 1 ? (beyond ? 0.0f : vectors[i]) : vectors[i]) + lost, before = sum;
        sum += term;
        lost = term - (sum - before);
    }
    ACROSS_VECTOR(FLOATS, LANES, sum, a + b)
    for (int i = 0; i < VECTORS; i++) vectors[i] /= sum;
    for (int col = 0; col < COLUMNS; col += V) STORE(row, col, pieces[col / V]);
}
#undef VECTORS
