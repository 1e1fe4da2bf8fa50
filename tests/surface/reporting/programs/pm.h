/* A one-megabyte pool and the instructions, for the programs that reports are tested on. */
#pragma once

#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define POOL_SIZE (1 << 20)
#define LINE_WORDS 8
#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))

typedef volatile uint64_t word;

INLINE void clflush(const volatile void *p) {
    __asm__ volatile("clflush (%0)" ::"r"(p) : "memory");
}
INLINE void clwb(const volatile void *p) { __asm__ volatile("clwb (%0)" ::"r"(p) : "memory"); }
INLINE void sfence(void) { __asm__ volatile("sfence" ::: "memory"); }
INLINE void mfence(void) { __asm__ volatile("mfence" ::: "memory"); }

INLINE void stream(word *p, uint64_t value) {
    __asm__ volatile("movnti %1, %0" : "=m"(*p) : "r"(value) : "memory");
}

static inline word *map_pool(const char *path, int flags) {
    int file = open(path, O_RDWR | O_CREAT | flags, 0600);
    if (file < 0 || ftruncate(file, POOL_SIZE) != 0) {
        perror(path);
        exit(3);
    }
    word *pool = mmap(NULL, POOL_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (pool == MAP_FAILED) {
        exit(3);
    }
    return pool;
}
