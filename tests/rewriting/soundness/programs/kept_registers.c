/* gcc sees that flush_two changes few registers, and keeps values in the others across it. */
#include <immintrin.h>
#include <stdio.h>

static long pool[64];

static __attribute__((noinline)) void flush_two(char *first, char *second) {
    _mm_clflush(first);
    _mm_clflush(second);
    _mm_sfence();
}

__attribute__((noinline)) void carry(volatile long *p, char *first, char *second) {
    long a = p[0], b = p[1], c = p[2], d = p[3], e = p[4], f = p[5];
    long g = p[6], h = p[7], i = p[8], j = p[9], k = p[10];
    flush_two(first, second);
    p[11] = a, p[12] = b, p[13] = c, p[14] = d, p[15] = e, p[16] = f;
    p[17] = g, p[18] = h, p[19] = i, p[20] = j, p[21] = k;
}

int main(int count, char **words) {
    for (int each = 0; each < 11; each++)
        pool[each] = each + (words != NULL);
    carry(pool, (char *)(pool + count), (char *)(pool + 30 * count));
    for (int each = 11; each < 22; each++)
        printf("%ld\n", pool[each]);
    return 0;
}
