/* Flushes and fences, as the build chooses them: FLUSH and FENCE name one of the six pairs, and
 * EXPERT selects the source edit that keeps the guarantees of clflush and mfence.
 * PERSISTENT_CACHES is the edit for a machine on which a visible store is durable.
 *
 * Every index changes the pool in two steps. It writes a draft, which nothing points to yet, and
 * makes it durable. Then one 8-byte store commits it. */
#ifndef TARGETS_PERSIST_H
#define TARGETS_PERSIST_H

#include <stddef.h>
#include <stdint.h>

#ifndef FLUSH
#define FLUSH "clflush"
#define FENCE "mfence"
#endif

enum { LINE = 64 };

/* One whole store, which the compiler may not merge or reorder with another. */
static inline void store(uint64_t *word, uint64_t value) { *(volatile uint64_t *)word = value; }

#ifdef PERSISTENT_CACHES

/* Only the compiler has to keep the stores in order. */
static inline void fence(void) { __asm__ volatile("" : : : "memory"); }

static inline void flush(__attribute__((unused)) const void *address) {}

#else

static inline void flush(const void *address) {
    __asm__ volatile(FLUSH " %0" : : "m"(*(const char *)address) : "memory");
}

static inline void fence(void) { __asm__ volatile(FENCE : : : "memory"); }

#endif

static inline void flush_range(const void *start, size_t bytes) {
    const char *end = (const char *)start + bytes;
    for (const char *line = (const char *)((uintptr_t)start & -(uintptr_t)LINE); line < end;
         line += LINE)
        flush(line);
}

#ifdef EXPERT

/* Keeps later loads behind earlier stores, as mfence does, but does not wait for flushes that
 * come after it. The byte lies below the red zone, so it is dead. */
static inline void load_barrier(void) { __asm__ volatile("lock notb -136(%%rsp)" : : : "memory"); }

/* For a draft: no shared load comes before the commit's barrier, so sfence is enough. */
static inline void persist_draft(const void *start, size_t bytes) {
    fence();
    flush_range(start, bytes);
    fence();
}

/* The first fence orders nothing that the barrier does not, but it measures faster with it. */
static inline void persist_line(const void *address) {
    fence();
    load_barrier();
    flush(address);
    fence();
}

#else

static inline void persist_draft(const void *start, size_t bytes) {
    fence();
    flush_range(start, bytes);
    fence();
}

static inline void persist_line(const void *address) { persist_draft(address, sizeof(uint64_t)); }

#endif

static inline void commit(uint64_t *word, uint64_t value) {
    store(word, value);
    persist_line(word);
}

#endif
