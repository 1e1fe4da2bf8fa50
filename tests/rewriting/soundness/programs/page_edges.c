/* Flush loops of every form, over ranges that touch the unmapped pages on both sides of a pool. */
#include <immintrin.h>
#include <stdio.h>
#include <sys/mman.h>

enum { PAGE = 4096 };

#define LOOP(name, loop)                                                                           \
    __attribute__((noinline)) void name(char *start, char *end) {                                  \
        __attribute__((unused)) long size = end - start;                                           \
        loop;                                                                                      \
        _mm_sfence();                                                                              \
    }

#define FORMS(FORM, step)                                                                          \
    FORM(up_##step, for (char *p = start; p < end; p += step) _mm_clflush(p))                      \
    FORM(indexed_##step, for (long i = 0; i < size; i += step) _mm_clflush(start + i))             \
    FORM(narrow_##step, for (int i = 0; i < (int)size; i += step) _mm_clflush(start + i))          \
    FORM(down_##step, for (char *p = end; p > start; p -= step) _mm_clflush(p - 1))                \
    FORM(indexed_down_##step, for (long i = size - 1; i >= 0; i -= step) _mm_clflush(start + i))   \
    FORM(counted_##step, for (long n = size / step; n--; start += step) _mm_clflush(start))        \
    FORM(step_first_##step, while ((size -= step) >= 0) _mm_clflush(start + size))

#define EVERY(FORM) FORMS(FORM, 1) FORMS(FORM, 8) FORMS(FORM, 24) FORMS(FORM, 32) FORMS(FORM, 64)
#define NAME(name, loop) name,

EVERY(LOOP)

static void (*volatile const loops[])(char *, char *) = {EVERY(NAME)};

int main(void) {
    char *pool = (char *)mmap(0, 3 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    mprotect(pool, PAGE, PROT_READ | PROT_WRITE);
    for (unsigned each = 0; each < sizeof loops / sizeof *loops; each++) {
        loops[each](NULL, NULL);
        for (int size = 0; size <= 200; size++) {
            loops[each](pool, pool + size);
            loops[each](pool + PAGE - size, pool + PAGE);
        }
    }
    puts("ok");
}
