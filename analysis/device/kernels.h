/* The instruction sequences that the stopwatch times. */
#ifndef BENTO_KERNELS_H
#define BENTO_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum { LINE = 64 };

/* Walks over the `count` blocks at `base`. A `step` of 0 stays in place. */
struct cursor {
    char *base;
    size_t block_bytes, count, position, step;
    uint64_t random_state; /* not 0: ignore `step` and jump at random */
};

struct kernel {
    const char *name;
    void (*run)(struct cursor *cursor, size_t blocks);
    unsigned needs; /* bits of CPUID leaf 7, EBX */
};

/* Ends with a null name. */
extern const struct kernel kernels[];

#endif
