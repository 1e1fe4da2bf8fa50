/* Threads append to one log, under a lock whose mutual exclusion rests on a persist's mfence. */
#include <emmintrin.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

enum { ROUNDS = 2000 };

static volatile struct { _Alignas(64) long value; } wants[2], turn;
static volatile long count, entries[2 * ROUNDS];

__attribute__((noinline)) static void flush(volatile long *address) {
    _mm_clflush((const void *)address);
}

static void *append(void *argument) {
    long me = (long)argument;
    for (long round = 0; round < ROUNDS; round++) {
        wants[me].value = 1;
        turn.value = !me;
        flush(&wants[me].value);
        _mm_mfence();
        while (wants[!me].value && turn.value != me)
            sched_yield();
        entries[count] = round + me;
        flush(&entries[count]);
        count = count + 1;
        flush(&count);
        wants[me].value = 0;
    }
    return NULL;
}

int main(void) {
    pthread_t other;
    if (pthread_create(&other, NULL, append, (void *)1) != 0)
        return 1;
    append((void *)0);
    pthread_join(other, NULL);
    long sum = 0;
    for (long i = 0; i < count; i++)
        sum += entries[i];
    printf("%ld %ld\n", count, sum);
}
