/* clang drops a static function's argument if it is the same in every call, and keeps the name.
 * Each helper here then has other arguments than its source says. Prints "ok". */
#include <stdio.h>

#define HELPER static __attribute__((noinline))
#define PERSIST(start, size)                                                                       \
    for (size_t i = 0; i < (size); i += 64)                                                        \
        __builtin_ia32_clflush((start) + i);                                                       \
    __builtin_ia32_sfence()

_Alignas(64) char pool[1024];

HELPER void same_length(char *start, size_t size) { PERSIST(start, size); }
HELPER void same_start(char *start, size_t size) { PERSIST(start, size); }

HELPER void copy_same_length(char *to, const char *from, size_t size) {
    __builtin_memcpy(to, from, size);
    PERSIST(to, size);
}

int main(int argc, __attribute__((unused)) char **argv) {
    pool[0] = 1;
    same_length(pool, 256);
    same_length(pool + 256 * argc, 256);
    same_start(pool, 64 * argc);
    same_start(pool, 128 * argc);
    copy_same_length(pool + 256 * argc, pool, 64);
    copy_same_length(pool + 512, pool + 256 * argc, 64);
    puts(pool[512] == 1 ? "ok" : "wrong");
}
