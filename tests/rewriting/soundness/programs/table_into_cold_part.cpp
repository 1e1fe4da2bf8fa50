// Two entries of the switch's table lead into apply.cold, at offsets 0 and 3. No direct jump joins
// the two parts.
#include <immintrin.h>
#include <stdio.h>

long persistent[64];

__attribute__((cold, noinline)) void report(long code) { printf("error %ld\n", code); }

__attribute__((noinline)) long apply(long *p, int op, long v) {
    switch (op) {
    case 0:
        p[0] = v;
        break;
    case 1:
        p[1] += v;
        break;
    case 2:
        p[2] -= v;
        break;
    case 5:
        p[3] ^= v;
        break;
    case 3:
        v = -v;
        [[fallthrough]];
    case 4:
        report(v), p[8] = v, _mm_clflush(p + 8), _mm_sfence();
        throw v;
    }
    return p[0] + v;
}

int main(int argc, char **) {
    for (int op = 5; op >= 0; op--) {
        try {
            apply(persistent, op, argc);
        } catch (long) {
        }
    }
}
