/* Errors and random numbers, for the programs in this folder. */
#pragma once

#include <pmruntime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline _Noreturn void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static inline void check(pmr_status status) {
    if (status != PMR_OK)
        fail(pmr_status_name(status), pmr_status_message(status));
}

/* The index of `word` in `names`, which ends with NULL. */
static inline int choose(const char *word, const char *const names[]) {
    for (int index = 0; names[index]; index++)
        if (strcmp(word, names[index]) == 0)
            return index;
    fail(word, "unknown name");
}

static inline pmr_log_config log_named(const char *kind, const char *packing) {
    static const char *const kinds[] = {"poplog", "rawl", "classic", "header", "dancing", NULL};
    static const char *const packings[] = {"padded", "packed", NULL};
    return (pmr_log_config){choose(kind, kinds), choose(packing, packings), 0};
}

static inline pmr_cells_kind cells_named(const char *kind) {
    return choose(kind, (const char *const[]){"fam", "cow", "log", NULL});
}

/* The high half of Knuth's 64-bit linear congruential generator. */
static inline uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 32;
}

static inline size_t random_below(uint64_t *state, size_t limit) {
    return (uint64_t)next_random(state) * limit >> 32;
}

static inline void fill_random(void *bytes, size_t length, uint64_t *state) {
    for (size_t index = 0; index < length; index++)
        ((unsigned char *)bytes)[index] = next_random(state) >> 24;
}
