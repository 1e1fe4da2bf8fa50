/* Readers that get to the line by a longer way than those of readers.c. The names mean the same. */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stepper.h"

#define OPAQUE __attribute__((noinline))
#define COLD __attribute__((noinline, cold))
#define WORD(p) (*(volatile long *)(p))
#define SIX long a, long b, long c, long d, long e, long f
#define SUM (shared[1] = a + b + c + d + e + f)
#define GIVEN input, 2, 3, 4, 5, input

__attribute__((used)) static const char purpose[] = "persistent";

struct range {
    char *start;
    size_t size, generation;
};

struct link {
    struct link *volatile next;
    volatile long value;
};

static inline __attribute__((always_inline)) void inlined(char *p) {
    __builtin_ia32_clflush(p);
    __builtin_ia32_mfence();
}

OPAQUE void line(char *p) { inlined(p); }

OPAQUE void lines(char *p, size_t size) {
    for (size_t at = 0; at < size; at += 64)
        __builtin_ia32_clflush(p + at);
    __builtin_ia32_mfence();
}

OPAQUE void downwards(char *p, size_t size) {
    for (char *at = p + size - 1; at >= p; at -= 64)
        __builtin_ia32_clflush(at);
    __builtin_ia32_mfence();
}

OPAQUE void by_number(char *p, size_t size) {
    for (size_t n = (size_t)p / 64; n <= ((size_t)p + size - 1) / 64; n++)
        __builtin_ia32_clflush((char *)(n * 64));
    __builtin_ia32_mfence();
}

OPAQUE void by_remainder(char *p, size_t size) {
    for (char *at = p - (size_t)p % 64; at < p + size; at += 64)
        __builtin_ia32_clflush(at);
    __builtin_ia32_mfence();
}

OPAQUE void counted(char *p, int count) {
    while (count--)
        __builtin_ia32_clflush(p + 64 * count);
    __builtin_ia32_mfence();
}

OPAQUE void between(char *p, char *end) {
    do
        __builtin_ia32_clflush(p);
    while ((p += 64) < end);
    __builtin_ia32_mfence();
}

OPAQUE void seventh(SIX, char *p) { SUM, inlined(p); }
OPAQUE void by_value(struct range range) { lines(range.start, range.size); }
OPAQUE void by_reference(const struct range *range) { lines(range->start, range->size); }
OPAQUE long peek_seventh(SIX, char *p) { return SUM, WORD(p); }
OPAQUE void fill_seventh(SIX, char *p) { WORD(p) = SUM; }
OPAQUE long peek_range(const struct range *range) { return WORD(range->start); }
OPAQUE void slot_into(char *p, char **slot) { line(*slot = p + 64 * (shared[3] & 1)); }
COLD void rarely(void) { shared[2]++; }

COLD long peek_rarely(char *p) { return WORD(p); }

OPAQUE void unless_fresh(char *p, long is_fresh) {
    if (!is_fresh) {
        rarely();
        inlined(p);
        rarely();
    }
    shared[4]++;
}

char *cursor;
__thread char *own_cursor;
OPAQUE void at_cursor(void) { inlined(cursor); }
OPAQUE void at_own_cursor(void) { inlined(own_cursor); }

CASE(reads_in_a_cold_part) {
    long value = 0;
    inlined(pm);
    if (!input)
        rarely(), value = WORD(pm), rarely();
    return shared[5] += value;
}

CASE(reads_behind_a_cold_part) {
    if (!input)
        rarely(), inlined(pm), rarely();
    return shared[5] += WORD(pm);
}

CASE(reads_behind_a_cold_call) {
    if (!input)
        rarely(), line(pm), rarely();
    return shared[5] += WORD(pm);
}

CASE(reads_past_a_cold_part) {
    line(pm);
    if (!input)
        return rarely(), shared[5] += peek_rarely(pm);
    return shared[6]++;
}

CASE(reads_behind_a_helpers_cold_part) { return unless_fresh(pm, input), WORD(pm); }
CASE(reads_behind_a_stack_argument) { return seventh(GIVEN, pm), WORD(pm); }
CASE(reads_through_a_stack_argument) {
    return line(pm), peek_seventh(shared[7], 2, 3, 4, 5, 6, pm) + 1;
}
CASE(reads_behind_a_structure) { return by_value((struct range){pm, 128, input}), WORD(pm); }
CASE(reads_behind_a_reference) { return by_reference(&(struct range){pm, 128, input}), WORD(pm); }
CASE(reads_through_a_reference) { return line(pm), peek_range(&(struct range){pm, 128, input}); }
CASE(reads_behind_a_global) { return cursor = pm, at_cursor(), WORD(cursor); }
CASE(reads_behind_a_thread_local) { return own_cursor = pm, at_own_cursor(), WORD(own_cursor); }
CASE(reads_behind_an_index) { return lines(pm, 256), WORD(pm + 128); }
CASE(reads_behind_a_descent) { return downwards(pm, 256 + input), WORD(pm + 64); }
CASE(reads_behind_a_fixed_descent) { return downwards(pm, 256), WORD(pm); }
CASE(reads_behind_line_numbers) { return by_number(pm, 256 + input), WORD(pm + 64); }
CASE(reads_behind_a_remainder) { return by_remainder(pm, 256 + input), WORD(pm + 64); }
CASE(reads_behind_a_countdown) { return counted(pm, 3 + input), WORD(pm + 64); }
CASE(reads_between_two_pointers) { return between(pm, pm + 256 + input), WORD(pm + 64); }

CASE(reads_what_a_helper_handed_out) {
    char *slot;
    slot_into(pm, &slot);
    return WORD(slot);
}

CASE(reads_one_of_two) {
    line(pm), line(far);
    return WORD(input ? pm : far);
}

CASE(reads_a_chosen_line) {
    char *p = input ? pm : far;
    return line(p), WORD(p);
}

CASE(reads_what_either_branch_flushed) {
    char *p;
    if (shared[8] == input)
        line(p = pm), shared[9]++;
    else
        shared[10]++, lines(p = far, 64);
    return WORD(p);
}

CASE(reads_along_a_list) {
    long sum = 0;
    for (struct link *at = (void *)pm; at && sum < 1; at = at->next)
        line((char *)at), sum += at->value + 1;
    return sum;
}

CASE(reads_in_the_next_round) {
    long sum = 0;
    for (unsigned long i = 0; i < 3 + input; i++) {
        sum += WORD(pm);
        line(pm = far + 64 * (shared[i] & 7));
    }
    return sum;
}

CASE(reads_in_a_case) {
    line(pm);
    switch (shared[11] + input) {
    case 0:
        return WORD(pm);
    case 1:
        return shared[12]++;
    case 2:
        return shared[13] * 3;
    case 3:
        return shared[14]--;
    case 4:
        return shared[15] ^ 5;
    case 5:
        return shared[16] = 9;
    }
    return 0;
}

CASE(reads_a_whole_structure) {
    struct page {
        long words[64];
    };
    lines(pm, sizeof(struct page));
    *(struct page *)shared = *(struct page *)pm;
    return 0;
}

CASE(reads_on_from_a_lower_line) {
    long sum = 0;
    line(pm), line(pm + 64), inlined(pm + 128);
    for (unsigned long i = 0; i < 24 - input; i++)
        sum += WORD(pm + 8 * i);
    return sum;
}

CASE(reads_by_printing) { return line(pm), snprintf((char *)shared, 9, "%lu%.*s", input, 1, pm); }

CASE(reads_a_slot_of_a_ring) {
    volatile unsigned long *ring = shared + 20;
    line(pm + 64 * (ring[0] % (ring[1] + 3)));
    return WORD(pm + 64 * (ring[0] % (ring[1] + 3)));
}

CASE(reads_by_parsing) { return line(pm), atol(pm); }
CASE(reads_by_comparing) { return line(pm), !memcmp(pm, shared, 9 + input); }
CASE(reads_into_a_register_pair) { return line(pm), *(volatile double *)pm * 3; }

CASE(writes_behind_a_stack_argument) { return WORD(pm) = 1, seventh(GIVEN, pm), WORD(pm); }
CASE(writes_through_a_stack_argument) { return fill_seventh(GIVEN, pm), line(pm), WORD(pm); }
CASE(writes_behind_a_structure) {
    return WORD(pm) = 1, by_value((struct range){pm, 64, input}), WORD(pm);
}

CASE(writes_before_a_cold_part) {
    WORD(pm) = 1;
    if (!input)
        rarely(), inlined(pm), rarely();
    return shared[5] += WORD(pm);
}
