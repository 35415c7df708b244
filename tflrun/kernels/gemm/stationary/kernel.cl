// Each warp has some rows and one of PARTS ranges of the output channels. Nothing passes through local memory.
const int job = tile * (WG / 32) + DIV(LID, 32);
const int first_row = DIV(job, PARTS) * 16 * TM, row_limit = X_LIMIT, first_chunk = MOD(job, PARTS) * CHUNKS;
#define BEFORE_PATCHES AWAIT()
#define RUN_OPERANDS OPERANDS
#define FETCH_RUN FETCH
#define FINISH_RUN FINISH
@WARP@
