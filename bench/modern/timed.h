/* What the suite's programs share. Each does its operations, checks what it stored, and prints
 * how many operations it does in a second of CPU time. */
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <time.h>

enum { LINE = 64 };

static inline uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return *state >> 32;
}

static inline void fill_randomly(unsigned char *bytes, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++)
        bytes[i] = next_random(&seed);
}

static inline double cpu_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline void print_rate(long operations, double started) {
    printf("%.0f\n", operations / (cpu_seconds() - started));
}
