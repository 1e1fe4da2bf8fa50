/* Only the switch's table leads to apply's cold part, so that part has no caller to be seen. With
 * -fipa-ra, sum keeps values across the call in every register that apply does not touch. */
#include <immintrin.h>
#include <stdio.h>

long persistent[512];

static __attribute__((cold, noinline)) void count_rare(void) { persistent[500]++; }

static __attribute__((noinline)) void apply(long *p, long *q, unsigned operation) {
    switch (operation) {
    case 0:
        p[0] = 1;
        break;
    case 1:
        p[1] += 2;
        break;
    case 2:
        p[2] -= 3;
        break;
    case 3:
        p[3] ^= 4;
        break;
    case 4:
        p[4] |= 5;
        break;
    case 6:
        p[5] &= 6;
        break;
    case 7:
        p[6] *= 7;
        break;
    case 5:
        count_rare(), *p = *q = 1000, _mm_clflush(p), _mm_clflush(q), _mm_sfence();
        break;
    }
}

__attribute__((noipa)) long sum(volatile long *v, long *p, long *q, unsigned operation) {
    long a = v[0], b = v[1], c = v[2], d = v[3], e = v[4], f = v[5];
    apply(p, q, operation);
    return v[0] * a + v[1] * b + v[2] * c + v[3] * d + v[4] * e + v[5] * f;
}

int main(void) {
    long v[6] = {1, 2, 3, 4, 5, 6};
    puts(sum(v, persistent, persistent + 64, 5) == 91 ? "ok" : "wrong");
}
