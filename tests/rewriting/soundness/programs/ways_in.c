/* Code next to a flush is reached from a cold part, a builtin longjmp, a table of distances, and
 * (with -fsplit-stack) the routine that grows the stack. Prints "ok". */
#include <stdio.h>

#define OPAQUE __attribute__((noinline))

long pool[64];
volatile long complaints, rounds = 9;
static void *recovery[5];

OPAQUE __attribute__((cold)) void complain(void) { complaints++; }
OPAQUE void give_up(void) { __builtin_longjmp(recovery, 1); }

OPAQUE long with_cold_part(long *words, long count) {
    long sum = 0;
    for (long i = 0; i < count; i++) {
        if (i % 4 == 3) {
            complain();
            sum += 100;
        } else {
            words[i] = i;
            __builtin_ia32_clflush(words + i);
        }
        __builtin_ia32_clflush(words);
        sum++;
    }
    return sum;
}

OPAQUE long with_builtin_longjmp(long *words) {
    if (!__builtin_setjmp(recovery)) {
        words[0] = 5;
        __builtin_ia32_clflush(words);
        give_up();
    }
    __builtin_ia32_clflush(words + 8);
    return words[0];
}

OPAQUE long with_distances(long *words, long step) {
    static const int distances[] = {0, &&second - &&first, &&third - &&first};
    long done = 0;
    goto *(&&first + distances[step]);
first:
    done++;
    __builtin_ia32_clflush(words);
second:
    done++;
    __builtin_ia32_clflush(words + 8);
third:
    return done;
}

OPAQUE long deep(long depth) {
    volatile long frame[64];
    frame[depth & 63] = 1;
    __builtin_ia32_clflush(pool);
    long below = depth ? deep(depth - 1) : 0;
    __builtin_ia32_clflush(pool + 8);
    return below + frame[depth & 63];
}

int main(void) {
    int right = with_cold_part(pool, rounds) == 209 && complaints == 2;
    right &= with_builtin_longjmp(pool) == 5 && deep(rounds * 100) == 901;
    for (long step = 0; step < rounds; step++)
        right &= with_distances(pool, step % 3) == 2 - step % 3;
    puts(right ? "ok" : "wrong");
}
