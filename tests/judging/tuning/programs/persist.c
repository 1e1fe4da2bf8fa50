#include <immintrin.h>

static char line[64];

/* Returns the first byte of its own flush, which any patch changes. */
int persist(void) {
    const unsigned char *site;
    line[0]++;
    __asm__ volatile("lea 1f(%%rip), %0\n1: clflush %1" : "=&r"(site) : "m"(line) : "memory");
    _mm_mfence();
    return *site;
}
