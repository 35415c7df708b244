// How many running sums of the row's weights are not above the drawn share of their total.
double total = 0, sum = 0;
OVERLAPPED for (int i = 0; i < CLASSES; i++) total += as_double(weights(row, i));
const double wanted = as_double(shares(row, col)) * total;
int count = 0;
OVERLAPPED for (int i = 0; i < CLASSES; i++) count += (sum += as_double(weights(row, i))) <= wanted;
return count;
