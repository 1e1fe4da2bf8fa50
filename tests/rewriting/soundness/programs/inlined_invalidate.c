/* The compiler inlines the helper, so only debug information has its name. */
#include <immintrin.h>

#define OPAQUE __attribute__((noinline))

static inline void cache_invalidate(volatile void *p) {
    _mm_clflush((void *)p);
    _mm_mfence();
}

OPAQUE long read_remote(volatile long *p) {
    cache_invalidate(p);
    return *p;
}

/* Whoever loads the line is out of sight. */
OPAQUE void prepare_remote(long *p) { cache_invalidate(p + 8); }

OPAQUE void persist(long *p) {
    _mm_clflush(p);
    _mm_sfence();
}

long shared[64];

int main(void) { return (int)read_remote(shared); }
