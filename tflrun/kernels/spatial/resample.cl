const int place = MOD(DIV(row, INNER), TARGET), first = firsts[place];
if (first < 0) return FILL;
const int start = (DIV(row, INNER * TARGET) * SOURCE + first) * INNER + MOD(row, INNER);
int sum = 1 << (BITS - 1);
for (int i = 0; i < REACH; i++) sum += x(start + MIN(i, SOURCE - 1 - first) * INNER, col) * weights[place * REACH + i];
return MIN(sum >> BITS, 255);
