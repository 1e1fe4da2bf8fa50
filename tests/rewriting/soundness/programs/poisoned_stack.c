/* Runs each function on a poisoned stack of its own, as a coroutine library would, and prints the
 * offset of every 8-byte word that is no longer poison. */
#include <stdio.h>

#define OPAQUE __attribute__((noinline))
#define POISON 0xa5a5a5a5a5a5a5a5

typedef long task(char *start, long size);

long on_stack(char *start, long size, task *function, void *top);
__asm__(".pushsection .text\n"
        ".type on_stack, @function\n"
        "on_stack: push %rbx; mov %rsp, %rbx; mov %rcx, %rsp\n"
        "call *%rdx\n"
        "mov %rbx, %rsp; pop %rbx; ret\n"
        ".size on_stack, . - on_stack\n"
        ".popsection");

_Alignas(64) char pool[4096];
volatile long shared;

OPAQUE void flush(char *line) { __builtin_ia32_clflush(line); }
OPAQUE void fence(void) { __builtin_ia32_mfence(); }
void (*volatile chosen_flush)(char *) = flush;

OPAQUE long fenced_loop(char *start, long size) {
    *start = 1;
    __builtin_ia32_mfence();
    for (long i = 0; i < size; i += 64)
        __builtin_ia32_clflush(start + i);
    __builtin_ia32_mfence();
    return shared;
}

OPAQUE long two_pointers(char *start, long size) {
    __builtin_ia32_clflush(start);
    __builtin_ia32_clflush(start + size);
    __builtin_ia32_clflush(start + 8);
    __builtin_ia32_mfence();
    return shared;
}

OPAQUE long calls_helpers(char *start, long size) {
    flush(start);
    flush(start + 8);
    flush(start + size);
    fence();
    return shared;
}

OPAQUE long calls_by_pointer(char *start, long size) {
    for (long i = 0; i < size; i += 64)
        chosen_flush(start + i);
    fence();
    return shared;
}

int main(void) {
    enum { WORDS = 512, TOP = WORDS - 16 };
    static _Alignas(16) volatile unsigned long stack[WORDS];
    task *const tasks[] = {fenced_loop, two_pointers, calls_helpers, calls_by_pointer};
    for (size_t n = 0; n < sizeof tasks / sizeof *tasks; n++) {
        for (int i = 0; i < WORDS; i++)
            stack[i] = POISON;
        printf("%ld:", on_stack(pool, 128, tasks[n], (void *)&stack[TOP]));
        for (int i = 0; i < WORDS; i++)
            if (stack[i] != POISON)
                printf(" %d", 8 * (i - TOP));
        putchar('\n');
    }
}
