// How many of the `count` sorted boundaries are not above the number.
int low = 0, high = count;
while (low < high) {
    const int middle = hadd(low, high);
    if (NUMBER < boundaries[middle]) high = middle;
    else low = middle + 1;
}
return low;
