/* An empty range may have any address: Rust gives an empty slice the address 1. Prints "ok". */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define HELPER __attribute__((noipa))

_Alignas(64) char pool[256];

static inline __attribute__((always_inline)) void flush_lines(char *start, size_t size) {
    if (size)
        for (char *line = start - (uintptr_t)start % 64; line < start + size; line += 64)
            __builtin_ia32_clflush(line);
}

HELPER void persist(char *start, size_t size) {
    flush_lines(start, size);
    __builtin_ia32_sfence();
}

HELPER void copy(char *to, const char *from, size_t size) {
    if (size)
        memcpy(to, from, size);
    flush_lines(to, size);
    __builtin_ia32_sfence();
}

int main(void) {
    static const uintptr_t addresses[] = {0, 1, 8, 63, 64, -1};
    for (size_t i = 0; i < sizeof addresses / sizeof *addresses; i++) {
        persist((char *)addresses[i], 0);
        copy((char *)addresses[i], (char *)addresses[i], 0);
    }
    copy(pool + 1, "ok", 3);
    persist(pool + 1, 100);
    puts(pool + 1);
}
