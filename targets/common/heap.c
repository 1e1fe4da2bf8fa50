#include "heap.h"

#include <stdlib.h>
#include <string.h>

enum { GRANULE = 16, WORD_BITS = 64, NAME_BYTES = 6, SMALLEST_POOL = 4096 };

static uint64_t granules_in(uint64_t bytes) { return (bytes + GRANULE - 1) / GRANULE; }

static uint64_t alignment_of(uint64_t bytes) { return bytes > GRANULE ? LINE : GRANULE; }

/* The bits for granules [first, end) in the word that holds `first`. */
static uint64_t word_mask(uint64_t first, uint64_t end) {
    uint64_t mask = UINT64_MAX << first % WORD_BITS;
    return end / WORD_BITS == first / WORD_BITS ? mask & ~(UINT64_MAX << end % WORD_BITS) : mask;
}

static uint64_t next_word(uint64_t granule) { return (granule | (WORD_BITS - 1)) + 1; }

static void toggle(struct heap *heap, uint64_t first, uint64_t end) {
    for (; first < end; first = next_word(first))
        heap->used[first / WORD_BITS] ^= word_mask(first, end);
}

/* The granule after a used one in [first, end), or 0 if all are free. */
static uint64_t past_obstacle(const struct heap *heap, uint64_t first, uint64_t end) {
    for (; first < end; first = next_word(first)) {
        uint64_t used = heap->used[first / WORD_BITS] & word_mask(first, end);
        if (used)
            return next_word(first) - __builtin_clzll(used);
    }
    return 0;
}

static const char *check_magic(const char *start, const char *magic) {
    static const char blank[SMALLEST_POOL];
    if (memcmp(start, magic, sizeof(uint64_t)) == 0 || memcmp(start, blank, sizeof blank) == 0)
        return NULL;
    return memcmp(start, magic, NAME_BYTES) == 0 ? "the pool's format has an unknown version"
                                                 : "not a pool of this index";
}

const char *heap_open(struct heap *heap, struct pool pool, const char *magic) {
    *heap = (struct heap){.header = (void *)pool.base, .granules = pool.bytes / GRANULE};
    if (pool.bytes < SMALLEST_POOL)
        return "too small to be a pool";
    const char *error = check_magic(pool.base, magic);
    if (error)
        return error;
    heap->used = calloc(heap->granules / WORD_BITS + 1, sizeof *heap->used);
    if (!heap->used)
        return "out of memory";
    toggle(heap, 0, LINE / GRANULE);
    return NULL;
}

void heap_close(struct heap *heap) { free(heap->used); }

static uint64_t first_fit(const struct heap *heap, uint64_t first, uint64_t bytes) {
    uint64_t length = granules_in(bytes), step = alignment_of(bytes) / GRANULE;
    for (;;) {
        first = (first + step - 1) & -step;
        if (first + length > heap->granules)
            return 0;
        uint64_t next = past_obstacle(heap, first, first + length);
        if (!next)
            return first;
        first = next;
    }
}

uint64_t heap_allocate(struct heap *heap, uint64_t bytes) {
    uint64_t first = first_fit(heap, heap->cursor, bytes);
    if (!first && !(first = first_fit(heap, 0, bytes)))
        return 0;
    heap->cursor = first + granules_in(bytes);
    toggle(heap, first, heap->cursor);
    return first * GRANULE;
}

void heap_free(struct heap *heap, uint64_t block, uint64_t bytes) {
    toggle(heap, block / GRANULE, block / GRANULE + granules_in(bytes));
}

bool heap_claim(struct heap *heap, uint64_t block, uint64_t bytes) {
    uint64_t first = block / GRANULE, end = first + granules_in(bytes);
    if (block % alignment_of(bytes) != 0 || end > heap->granules || past_obstacle(heap, first, end))
        return false;
    toggle(heap, first, end);
    return true;
}
