/* Idioms as compilers really translate them. Each touches one line, or eight. */
#include <assert.h>
#include <stdint.h>
#include <x86intrin.h>

#include "../../../rewriting/rewriter/programs/stepper.h"

#define HELPER __attribute__((noinline)) static

static volatile unsigned latency;
static volatile int eight = 8;

HELPER void flush_checked(char *line) {
    assert((uintptr_t)line > 4096);
    _mm_clflush(line);
}

HELPER void flush_and_spin(char *line) {
    unsigned processor;
    uint64_t start = __rdtscp(&processor);
    _mm_clflush(line);
    while (__rdtscp(&processor) - start < latency)
        _mm_pause();
}

HELPER void flush_range(char *start, long size) {
    for (char *line = (char *)((uintptr_t)start & ~63ul); line < start + size; line += 64)
        _mm_clflush(line);
}

CASE(loop_over_a_helper_that_asserts) {
    for (long offset = 0; offset < eight * 64; offset += 64)
        flush_checked(pm + offset);
    _mm_sfence();
    return 0;
}

CASE(three_calls_with_a_spin) {
    pm[0] = 1;
    flush_and_spin(pm);
    flush_and_spin(near);
    flush_and_spin(pm + 16);
    _mm_sfence();
    return 0;
}

CASE(three_ranges) {
    pm[0] = 1;
    flush_range(pm, eight);
    flush_range(near, eight);
    flush_range(pm + 16, eight);
    _mm_sfence();
    return 0;
}

CASE(word_by_word) {
    int words = eight * 8;
    pm[0] = 1;
    for (int word = 0; word < words; word++)
        _mm_clflush((long *)pm + word);
    _mm_sfence();
    return 0;
}
