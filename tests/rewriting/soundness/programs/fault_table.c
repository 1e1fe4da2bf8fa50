/* A table lists the instructions that may fault, each with the place at which to go on, and the
 * signal handler looks the faulting address up. With RELATIVE, an entry holds distances from
 * itself, as in Linux. Prints "ok". */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <ucontext.h>
#include <unistd.h>

#ifdef RELATIVE
typedef int place;
#define ENTRY ".pushsection fixups, \"a\"; .balign 4; .long 1b - ., 2b - .; .popsection"
#define ADDRESS(field) ((greg_t)(&(field)) + (field))
#else
typedef greg_t place;
#define ENTRY ".pushsection fixups, \"aw\"; .balign 8; .quad 1b, 2b; .popsection"
#define ADDRESS(field) (field)
#endif

#define OPAQUE __attribute__((noinline))

extern const struct fixup { place fault, resume; } __start_fixups[], __stop_fixups[];

long pool[16];
long *volatile unmapped;

static void on_fault(int signal_number, __attribute__((unused)) siginfo_t *info, void *context) {
    greg_t *ip = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    for (const struct fixup *entry = __start_fixups; entry < __stop_fixups; entry++)
        if (ADDRESS(entry->fault) == *ip) {
            *ip = ADDRESS(entry->resume);
            return;
        }
    _exit(signal_number);
}

OPAQUE long load_between_flushes(long *from) {
    long value = -1;
    __builtin_ia32_clflush(pool);
    __asm__ volatile("1: mov (%1), %0; 2: " ENTRY : "+r"(value) : "r"(from) : "memory");
    __builtin_ia32_clflush(pool + 8);
    __builtin_ia32_mfence();
    return value;
}

OPAQUE long flush_that_faults(long *line) {
    long done = 0;
    __asm__ volatile("1: clflush (%1); inc %0; 2: " ENTRY : "+r"(done) : "r"(line) : "memory");
    __builtin_ia32_mfence();
    return done;
}

/* Optimized, the instruction that faults is the function's first, and the way on lies outside. */
OPAQUE void flush_at_the_start(long *line) {
    __asm__ volatile("1: clflush (%0); mfence; 3:\n"
                     ".pushsection .text.fixups, \"ax\"; 2: jmp 3b; .popsection\n" ENTRY
                     :
                     : "r"(line)
                     : "memory");
}

/* Has no flush of its own, but is small and quiet enough to be copied into its caller. */
OPAQUE long load(long *from) {
    long value = -1;
    __asm__ volatile("1: mov (%1), %0; 2: " ENTRY : "+r"(value) : "r"(from) : "memory");
    return value;
}

OPAQUE long caller(long *from) {
    __builtin_ia32_clflush(pool);
    long value = load(from) + flush_that_faults(from);
    __builtin_ia32_clflush(pool + 8);
    __builtin_ia32_mfence();
    return value;
}

OPAQUE void unrelated(long *line) {
    *line = 7;
    __builtin_ia32_clflush(line);
    __builtin_ia32_mfence();
}

int main(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL);
    unrelated(pool);
    flush_at_the_start(unmapped);
    int right = load_between_flushes(pool) == 7 && load_between_flushes(unmapped) == -1;
    right &= flush_that_faults(pool) == 1 && flush_that_faults(unmapped) == 0;
    right &= caller(pool) == 8 && caller(unmapped) == -1;
    puts(right ? "ok" : "wrong");
}
