/* What the crash tests' programs share. The macros give each use an instruction of its own. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define store(word, value) (*(volatile uint64_t *)(word) = (value))
#define stream(word, value)                                                                        \
    __asm__ volatile("movnti %1, %0" : "=m"(*(word)) : "r"((uint64_t)(value)) : "memory")
#define clflush(address) __asm__ volatile("clflush (%0)" : : "r"(address) : "memory")
#define clwb(address) __asm__ volatile("clwb (%0)" : : "r"(address) : "memory")
#define sfence() __asm__ volatile("sfence" : : : "memory")
#define mfence() __asm__ volatile("mfence" : : : "memory")

enum { POOL_BYTES = 16384 };

/* Creates the pool if it is missing. */
static inline void *map_pool(const char *path) {
    struct stat status;
    int file = open(path, O_RDWR | O_CREAT, 0644);
    if (file < 0 || fstat(file, &status) || (!status.st_size && ftruncate(file, POOL_BYTES)))
        exit(9);
    void *pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (pool == MAP_FAILED)
        exit(9);
    return pool;
}

/* One byte of output an operation. */
static inline void acknowledge(void) {
    if (write(STDOUT_FILENO, ".", 1) != 1)
        exit(9);
}

static inline uint64_t acknowledged(void) { return atol(getenv("BENTO_OUTPUT_BYTES")); }

static inline int reject(const char *why) {
    puts(why);
    return 1;
}
