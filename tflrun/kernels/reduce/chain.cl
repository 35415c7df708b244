T a = x(row * LENGTH, col);
OVERLAPPED for (int r = 1; r < LENGTH; r++) {
    const T b = x(row * LENGTH + r, col);
    a = COMBINE;
}
return a;
