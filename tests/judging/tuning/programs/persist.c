#include <immintrin.h>

static char line[64];

/* Returns a sum of its own first bytes, which any patch changes. */
int persist(void) {
    line[0]++;
    _mm_clflush(line);
    _mm_mfence();
    int sum = 0;
    for (int at = 0; at < 9; at++)
        sum = sum * 3 + ((const volatile unsigned char *)persist)[at];
    return sum;
}
