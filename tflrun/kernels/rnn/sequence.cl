// One sequence through time. Element i of each gate and state belongs to work-item i % WG, so only products and
// moments need barriers. The cell's functions do all the arithmetic.
#define ROW_AT(time) (TIME_MAJOR ? (time) * SEQUENCES + tile : tile * STEPS + (time))
#define ROW(step) ROW_AT(BACKWARD ? STEPS - 1 - (step) : (step))
#define EACH_GATE(first, end) UNROLL for (int g = first; g < (end); g++)
#define GATE(g) gates[(g) * CELLS + c]
enum { OUTPUT, FORGET, CANDIDATE, INPUT };

#if SPILLED
global uint4* const room = (global uint4*)spill + tile * AT_END;
#define MEET() barrier(CLK_GLOBAL_MEM_FENCE)
#else
local uint4* const room = scratch;
#define MEET() SYNC()
#endif

#if WITH_PEEPHOLES
#define PEEP(g) GATE(g) = $peep(CELL, g, GATE(g), peepholes(tile, (g) * CELLS + c), cell[c])
#else
#define PEEP(g)
#endif

#if WITH_NORMS
ROOM CAT(N, 4)* const moments = (ROOM CAT(N, 4)*)(room + AT_MOMENTS);
#define MEASURE(first, end)                                                                              \
    MEET();                                                                                              \
    EACH_GATE(first, end) if (LID == MOD(32 * g, WG)) moments[g] = $moments(CELL, g, gates + g * CELLS); \
    MEET()
#define READY(g) $normalize(CELL, g, GATE(g), moments[g], norms(g, c), biases(g, c))
#else
#define MEASURE(first, end)
#define READY(g) GATE(g)
#endif

const N numbers[] = {NUMBERS};
ROOM N* const gates = (ROOM N*)(room + AT_GATES);
ROOM N* const hidden = (ROOM N*)(room + AT_HIDDEN);
ROOM N* const cell = (ROOM N*)(room + AT_CELL);
ROOM $Element* const operand = (ROOM $Element*)(room + AT_OPERAND);

#if HELD
uint4 held[CEIL_DIV(GATES * CELLS, WG)][CEIL_DIV(OUTPUTS, CHUNK)];
#define EACH_PASS UNROLL for (int pass = 0; pass < CEIL_DIV(GATES * CELLS, WG); pass++)
#define EACH_CHUNK UNROLL for (int k = 0; k < CEIL_DIV(OUTPUTS, CHUNK); k++)
EACH_PASS EACH_CHUNK held[pass][k] = recurrent(k, 4 * MIN(pass * WG + LID, GATES * CELLS - 1));
#endif
AWAIT();

N early[GATES];  // the shares of a work-item's first cell, loaded a step ahead
EACH_GATE(0, GATES) early[g] = shares(ROW(0), g * CELLS + MIN(LID, CELLS - 1));
EACH(i, OUTPUTS) hidden[i] = first_hidden(tile, i);
#if GATES > 1
EACH(c, CELLS) cell[c] = first_cell(tile, c);
#endif

ROLLED for (int step = 0; step < STEPS; step++) {
    $Scaling scaling = {1, 0};
#if WITH_RECURRENT
    $make_operand(CELL, hidden, OUTPUTS, false, operand, &scaling, scratch);
    MEET();
#if HELD
    EACH_PASS {
        const int row = pass * WG + LID;
        if (row < GATES * CELLS) {
            CAT(SUM, 4) sums = 0;
            EACH_CHUNK sums = $add_products(operand, k, held[pass][k], sums);
            gates[row] = CENTRED($total(sums), recurrent, row, scaling.zero);
        }
    }
#else
    MULTIPLY(recurrent, GATES * CELLS, OUTPUTS, scaling.zero, gates)
#endif
    MEET();
#else
    EACH(c, CELLS) EACH_GATE(0, GATES) GATE(g) = diagonal(g, c) * hidden[c];
#endif

    EACH(c, CELLS) EACH_GATE(0, GATES) {
        const N share = WG > 1 && c == LID ? early[g] : shares(ROW(step), g * CELLS + c);
        GATE(g) = $accumulate(CELL, g, share, GATE(g), scaling.scale);
        if (g == FORGET || g == INPUT) { PEEP(g); }
    }
    EACH_GATE(0, GATES) early[g] = shares(ROW(MIN(step + 1, STEPS - 1)), g * CELLS + MIN(LID, CELLS - 1));

#if GATES == 1
    EACH(c, CELLS) hidden[c] = $activate(CELL, GATE(OUTPUT));
#else
    MEASURE(FORGET, GATES);
    EACH(c, CELLS) {
        const N forget = $logistic(CELL, READY(FORGET));
        const N input = GATES > INPUT ? $logistic(CELL, READY(INPUT)) : $complement(forget);
        GATE(CANDIDATE) = $activate(CELL, READY(CANDIDATE));
        cell[c] = $update(CELL, cell[c], forget, input, GATE(CANDIDATE));
        PEEP(OUTPUT);
    }
    MEASURE(OUTPUT, FORGET);
    ROOM N* const emitted = WITH_PROJECTION ? gates : hidden;
    EACH(c, CELLS) emitted[c] = $emit(CELL, $logistic(CELL, READY(OUTPUT)), cell[c], GATE(CANDIDATE));
#endif

#if WITH_PROJECTION
    $Scaling mixed = {1, 0};
    $make_operand(CELL, emitted, CELLS, true, operand, &mixed, scratch);
    MEET();
    MULTIPLY(projection, OUTPUTS, CELLS, mixed.zero, hidden)
    MEET();
    EACH(i, OUTPUTS) hidden[i] = $project(CELL, hidden[i], projection_bias(0, i), mixed.scale);
#endif
    EACH(i, OUTPUTS) STORE(0, ROW(step) * OUTPUTS + i, (T)hidden[i]);
}
#if GATES > 1
EACH(c, CELLS) STORE(0, SEQUENCES * STEPS * OUTPUTS + tile * CELLS + c, (T)cell[c]);
#endif

#undef ROW_AT
#undef ROW
#undef EACH_GATE
#undef EACH_PASS
#undef EACH_CHUNK
#undef GATE
#undef PEEP
#undef MEASURE
#undef MEET
#undef READY
#undef SUM
#undef CENTRED
#undef CHUNK
#undef EACH
#undef CELL_PARAMETERS
#undef CELL
#undef MULTIPLY
