// One work-item goes over the whole row for its elements. The sums run in blocks, to keep their rounding error small.
#define MEAN(result, term)                                                       \
    ROLLED for (int first = 0; first < COLUMNS; first += 128) {                  \
        float block = 0;                                                         \
        OVERLAPPED for (int i = first; i < MIN(first + 128, COLUMNS); i++) block += term; \
        result += block;                                                         \
    }                                                                            \
    result = divide(result, COLUMNS);
float mean = 0, variance = 0;
if (CENTRED) { MEAN(mean, element(row, i)) }
MEAN(variance, (element(row, i) - mean) * (element(row, i) - mean))
return (x(row, col) - mean) * divide(1, square_root(variance + epsilon));
#undef MEAN
