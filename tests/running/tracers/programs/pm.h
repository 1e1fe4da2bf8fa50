#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { POOL_BYTES = 1 << 20 };

#define CLFLUSH(address) __asm__ volatile("clflush (%0)" : : "r"(address) : "memory")
#define CLWB(address) __asm__ volatile("clwb (%0)" : : "r"(address) : "memory")
#define SFENCE() __asm__ volatile("sfence" : : : "memory")
#define MFENCE() __asm__ volatile("mfence" : : : "memory")
#define MOVNTI(address, value)                                                                     \
    __asm__ volatile("movnti %1, (%0)" : : "r"(address), "r"((uint64_t)(value)) : "memory")
#define REQUIRE(condition) ((condition) ? (void)0 : _exit(99))

static inline volatile uint64_t *map_pool(const char *path) {
    int file = open(path, O_RDWR | O_CREAT, 0600);
    REQUIRE(file >= 0 && ftruncate(file, POOL_BYTES) == 0);
    void *pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(pool != MAP_FAILED);
    close(file);
    return pool;
}
