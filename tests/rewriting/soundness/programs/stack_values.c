/* Each function sets a local to 1, has it cleared out of sight, and passes it to `commit`, which
 * must then do nothing. MANY is how often the last one branches first. Prints "ok". */
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <ucontext.h>

#define OPAQUE __attribute__((noinline))

char pool[128];
volatile long *volatile status;
volatile uintptr_t disguised;
volatile long zero;
static jmp_buf recovery;
static ucontext_t context;

OPAQUE long commit(char *line, long dirty) {
    if (!dirty)
        return 0;
    *line = 1;
    __builtin_ia32_clflush(line);
    return 1;
}

OPAQUE void give_up(void) { longjmp(recovery, 1); }

/* The address escapes after setjmp's first return, and is used after its second. */
OPAQUE long after_setjmp(void) {
    volatile long dirty;
    if (setjmp(recovery)) {
        dirty = 1;
        *status = 0;
        return commit(pool, dirty) + 10;
    }
    status = &dirty;
    give_up();
    return 0;
}

OPAQUE long after_getcontext(void) {
    static volatile int resumed;
    volatile long dirty;
    getcontext(&context);
    if (resumed) {
        dirty = 1;
        *status = 0;
        return commit(pool, dirty) + 10;
    }
    resumed = 1;
    status = &dirty;
    setcontext(&context);
    return 0;
}

static void clear_status(__attribute__((unused)) int signal_number) { *status = 0; }

OPAQUE long after_a_signal(void) {
    volatile long dirty;
    status = &dirty;
    dirty = 1;
    __asm__ volatile("int3");
    return commit(pool, dirty) + 10;
}

OPAQUE long through_a_disguised_address(void) {
    volatile long dirty;
    disguised = ~(uintptr_t)&dirty;
    dirty = 1;
    *(volatile long *)~disguised = 0;
    return commit(pool, dirty) + 10;
}

OPAQUE long through_an_index(void) {
    volatile long dirty[4];
    dirty[2] = 1;
    dirty[zero + 2] = 0;
    return commit(pool, dirty[2]) + 10;
}

#define TIMES_1(statement) statement
#define TIMES_8(s) s s s s s s s s
#define TIMES_64(s) TIMES_8(TIMES_8(s))
#define TIMES_512(s) TIMES_8(TIMES_64(s))
#define EXPANDED_TIMES(count, s) TIMES_##count(s)
#define TIMES(count, s) EXPANDED_TIMES(count, s)

/* So many slots and branches come first that an analysis may have stopped following them. */
OPAQUE long in_a_large_function(void) {
    volatile long dirty, slots[MANY];
    volatile long *slot = slots;
    TIMES(MANY, *slot++ = 1; if (zero) status = slot;)
    if (!zero)
        status = &dirty;
    dirty = 1;
    *status = 0;
    return commit(pool, dirty) + 10;
}

int main(void) {
    long (*const functions[])(void) = {after_setjmp,     after_getcontext,
                                       after_a_signal,   through_a_disguised_address,
                                       through_an_index, in_a_large_function};
    signal(SIGTRAP, clear_status);
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (functions[i]() != 10 || pool[0])
            return printf("function %zu is wrong\n", i);
    puts("ok");
}
