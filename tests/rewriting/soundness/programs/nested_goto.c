/* A non-local goto in GNU C: only the nested function knows the label. Prints "ok". */
#include <stdio.h>

static long pool[64];

__attribute__((noipa)) long fill(long *words, long count) {
    __label__ out;
    __attribute__((noinline)) void check(long value) {
        if (value > 3)
            goto out;
    }
    for (long i = 0; i < count; i++) {
        check(i);
        words[i] = i;
    }
    __builtin_ia32_clflush(words + 8);
out:
    __builtin_ia32_clflush(words);
    return words[3] + words[4];
}

int main(void) { puts(fill(pool, 8) == 3 ? "ok" : "wrong"); }
