/* Under CONVENTION, a caller keeps or passes values in registers that the usual ABI lets a callee
 * change. The calls go through pointers, so neither side can be found from the other. */
#include <immintrin.h>
#include <stdio.h>

#define ODD __attribute__((CONVENTION))

static long pool[64], total;

static ODD void add(long a, long b, long c, long d, long e, long f, long g, long h, long i,
                    long j) {
    total = a + b + c + d + e + f + g + h + i + j;
}

static __typeof__(add) *volatile adder = add;

static ODD void flush_two(long *first, long *second) {
    *first = *second = 1;
    _mm_clflush(first);
    _mm_clflush(second);
    _mm_sfence();
}

static __typeof__(flush_two) *volatile flusher = flush_two;

__attribute__((noinline)) long carry(volatile long *p, long *first, long *second) {
    long a = p[0], b = p[1], c = p[2], d = p[3], e = p[4];
    long f = p[5], g = p[6], h = p[7], i = p[8], j = p[9];
    flusher(first, second);
    *first = *second = 2;
    _mm_clflush(first);
    _mm_clflush(second);
    _mm_sfence();
    adder(a, b, c, d, e, f, g, h, i, j);
    return total;
}

int main(int count, __attribute__((unused)) char **words) {
    for (int each = 0; each < 10; each++)
        pool[each] = 1 << each;
    puts(carry(pool, pool + 20 * count, pool + 40 * count) == 1023 ? "ok" : "wrong");
}
