// How many running sums of the row's weights are not above the drawn share of their total. Whole blocks go first.
double total = 0, sum = 0, before = 0;
OVERLAPPED for (int i = 0; i < BLOCKS; i++) total += as_double(blocks(row, i));
const double wanted = as_double(shares(row, col)) * total;
int first = 0;
OVERLAPPED for (int i = 0; i < BLOCKS - 1; i++)
    if ((before += as_double(blocks(row, i))) <= wanted) sum = before, first += BLOCK;
int count = first;
OVERLAPPED for (int i = first; i < first + MIN(BLOCK, CLASSES - first); i++)
    count += (sum += as_double(weights(row, i))) <= wanted;
return count;
