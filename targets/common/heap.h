/* The pool's header, and an allocator that keeps nothing in the pool.
 *
 * A block is in use exactly when the index reaches it. Recovery claims each block that it
 * reaches, so a crash leaks nothing and allocating needs no flush. Blocks are named by their
 * offset in the pool, and 0 names none. */
#ifndef TARGETS_HEAP_H
#define TARGETS_HEAP_H

#include <stdbool.h>
#include <stdint.h>

#include "persist.h"
#include "pool.h"

#ifdef __cplusplus
extern "C" {
#endif

struct heap_header {
    uint64_t magic; /* six letters for the index, then two digits for its format's version */
    uint64_t root;
};

struct heap {
    struct heap_header *header;
    uint64_t *used; /* a bit a granule */
    uint64_t granules;
    uint64_t cursor;
};

/* Returns the cause of a failure, or NULL. heap_close is safe after either. */
const char *heap_open(struct heap *heap, struct pool pool, const char *magic);
void heap_close(struct heap *heap);

/* Returns 0 when the pool is full. The block holds arbitrary bytes. One of up to 16 bytes lies in
 * one cache line, and a larger one starts a line. */
uint64_t heap_allocate(struct heap *heap, uint64_t bytes);
void heap_free(struct heap *heap, uint64_t block, uint64_t bytes);

/* Marks a block as used. Fails if it is misaligned, outside the pool or overlaps another. */
bool heap_claim(struct heap *heap, uint64_t block, uint64_t bytes);

static inline void *heap_at(const struct heap *heap, uint64_t block) {
    return (char *)heap->header + block;
}

/* Gives a new pool its magic. It is inline so that it uses the index's own flush and fence. */
static inline void heap_sign(struct heap *heap, const char *magic) {
    uint64_t word;
    __builtin_memcpy(&word, magic, sizeof word);
    if (heap->header->magic != word)
        commit(&heap->header->magic, word);
}

#ifdef __cplusplus
}
#endif
#endif
