const QUERY query = queries(row, col);
int low = 0, high = LENGTH;
ROLLED while (low < high) {
    const int middle = low + (high - low) / 2;
    if (ordered(middle, 0) BEFORE query) low = middle + 1;
    else high = middle;
}
return low;
