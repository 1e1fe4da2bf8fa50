/* Helpers that serve writers and readers alike, with no name that tells. A case that starts with
 * `reads` must keep its clflush and the mfence behind it, and one with `writes` must lose it. */
#include <stddef.h>
#include <string.h>

#include "stepper.h"

#define OPAQUE __attribute__((noinline))
#define WORD(p) (*(volatile long *)(p))

void line(char *p), lines(char *p, size_t size), unfenced(char *p);

#ifndef WITHOUT_HELPERS
OPAQUE void line(char *p) {
    __builtin_ia32_clflush(p);
    __builtin_ia32_mfence();
}

OPAQUE void lines(char *p, size_t size) {
    __builtin_ia32_mfence();
    for (char *at = (char *)((size_t)p & -64); at < p + size; at += 64)
        __builtin_ia32_clflush(at);
    __builtin_ia32_mfence();
}

OPAQUE void unfenced(char *p) { __builtin_ia32_clflush(p); }
#endif

#ifndef WITHOUT_CASES
/* The cases' own callers cannot be seen. */
__attribute__((used)) static const char purpose[] = "persistent";

#ifdef THROUGH_POINTERS
static void (*volatile line_pointer)(char *) = line;
static void (*volatile lines_pointer)(char *, size_t) = lines;
#define line line_pointer
#define lines lines_pointer
#endif

struct queue {
    _Alignas(64) long head;
    _Alignas(64) long tail;
    _Alignas(64) long slots[8][8];
};

static OPAQUE void fill(char *p) { WORD(p) = 1; }
static OPAQUE long peek(char *p) { return WORD(p); }
static OPAQUE void wrapped(char *p) { lines(p + 64, 128); }
static OPAQUE char *fresh_slot(char *p, unsigned long index) {
    char *slot = p + 64 * (index % 7);
    line(slot);
    return slot;
}

CASE(reads_a_word) { return line(pm), WORD(pm); }
CASE(reads_a_field) { return line(pm), WORD(pm + 24); }
CASE(reads_within_a_range) { return lines(pm, 256), WORD(pm + 200); }
CASE(reads_through_a_wrapper) { return wrapped(pm), WORD(pm + 128); }
CASE(reads_in_a_callee) { return line(pm), peek(pm); }
CASE(reads_what_was_returned) { return WORD(fresh_slot(pm, input)); }
CASE(reads_after_two_flushes) { return line(pm), line(pm + 64), WORD(pm) + WORD(pm + 64); }

CASE(reads_by_copying) {
    lines(pm, 64);
    memcpy(shared, pm, 32 + input);
    return 0;
}

CASE(reads_every_word) {
    long sum = 0;
    lines(pm, 128 + input);
    for (unsigned i = 0; i < 16 + input; i++)
        sum += WORD(pm + 8 * i);
    return sum;
}

CASE(reads_beside_a_store) {
    volatile struct queue *queue = (void *)pm;
    queue->tail = 1;
    line((char *)&queue->head);
    return queue->head;
}

CASE(reads_and_then_answers) {
    volatile struct queue *queue = (void *)pm;
    for (unsigned long i = 0; i < 2 + input; i++) {
        line((char *)queue->slots[i % 7]);
        queue->slots[i % 7][1] = queue->slots[i % 7][0];
    }
    return 0;
}

CASE(reads_unless_it_stored) {
    if (input)
        WORD(pm) = 1;
    return line(pm), WORD(pm);
}

CASE(reads_by_polling) {
    WORD(pm) = 0;
    for (unsigned long tries = 2 + input; !WORD(pm) && tries; tries--)
        line(pm);
    return 0;
}

CASE(reads_behind_its_own_fence) {
    unfenced(pm);
    __builtin_ia32_mfence();
    long value = WORD(pm);
    WORD(far) = value;
    __asm__ volatile("clwb %0; sfence" : "+m"(*far));
    return value;
}

CASE(writes_a_word) { return WORD(pm) = 1, line(pm), 0; }
CASE(writes_and_loads_it_back) { return WORD(pm) = 1, line(pm), WORD(pm); }
CASE(writes_in_a_callee) { return fill(pm), line(pm), WORD(pm); }
CASE(writes_by_copying) { return memcpy(pm, shared, 64 + input), lines(pm, 128), WORD(pm); }
CASE(writes_before_loading_another_line) { return line(pm), WORD(pm + 64); }
CASE(writes_before_loading_past_the_range) { return lines(pm, 128), WORD(pm + 128); }
CASE(writes_after_the_flush) { return line(pm), WORD(pm) = 1, WORD(pm); }

CASE(writes_in_a_loop) {
    for (unsigned long i = 0; i < 3 - input; i++)
        WORD(pm + 8 * i) = 1;
    return lines(pm, 64), WORD(pm);
}

/* As FliT does, for another thread's store. */
CASE(writes_back_what_it_loaded) {
    long value = WORD(pm);
    line(pm);
    return value + WORD(pm + 8);
}
#endif
