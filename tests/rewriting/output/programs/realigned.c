/* Unwinds the stack from a signal at each instruction of a call through a pointer, in a frame that
 * the compiler has realigned. Prints one frame, then how many backtraces were cut short. */
#define _GNU_SOURCE
#include <execinfo.h>
#include <immintrin.h>
#include <signal.h>
#include <stdio.h>
#include <x86intrin.h>

enum { TRAP_FLAG = 0x100, WHOLE_DEPTH = 6 };

char persistent[64];
static volatile int steps, lost, inside;

static void flush_line(void *line) { _mm_clflush(line); }
void (*flush)(void *) = flush_line;

__attribute__((noipa)) void use(void *one, void *other) { (void)one, (void)other; }

__attribute__((noipa)) void show_caller(void) {
    void *frames[2];
    backtrace(frames, 2);
    backtrace_symbols_fd(frames + 1, 1, 1);
}

__attribute__((noipa)) void update(int size, int shows) {
    _Alignas(64) char aligned[64];
    char variable[size];
    use(aligned, variable);
    inside = 1, flush(persistent), _mm_sfence(), inside = 0;
    if (shows)
        show_caller();
}

static void on_step(int number) {
    void *frames[32];
    (void)number;
    steps += inside;
    lost += inside && backtrace(frames, 32) < WHOLE_DEPTH;
}

int main(int count, char **words) {
    (void)words;
    update(count, 1);
    signal(SIGTRAP, on_step);
    __writeeflags(__readeflags() | TRAP_FLAG);
    update(count, 0);
    __writeeflags(__readeflags() & ~TRAP_FLAG);
    printf("lost %d of %d\n", lost, steps);
}
