/* Does nothing but store and persist, which is the worst case for a tracer.
 * Usage: flushing POOL clflush|clwb UPDATES */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LINES = 1 << 16, LINE_WORDS = 8, POOL_BYTES = LINES * LINE_WORDS * sizeof(uint64_t) };

static void persist_with_clflush(void *address) {
    __asm__ volatile("clflush (%0); mfence" : : "r"(address) : "memory");
}

static void persist_with_clwb(void *address) {
    __asm__ volatile("clwb (%0); sfence" : : "r"(address) : "memory");
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: flushing POOL clflush|clwb UPDATES\n", stderr);
        return 2;
    }
    int file = open(argv[1], O_RDWR | O_CREAT, 0600);
    uint64_t *pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (pool == MAP_FAILED || ftruncate(file, POOL_BYTES)) {
        perror(argv[1]);
        return 2;
    }
    void (*volatile persist)(void *) =
        strcmp(argv[2], "clwb") ? persist_with_clflush : persist_with_clwb;
    uint64_t random = 1;
    for (long left = atol(argv[3]); left > 0; left--) {
        random = random * 6364136223846793005 + 1442695040888963407;
        uint64_t *line = &pool[(random >> 40) % LINES * LINE_WORDS];
        *line = random;
        persist(line);
    }
    return 0;
}
