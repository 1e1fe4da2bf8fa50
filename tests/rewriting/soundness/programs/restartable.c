/* A restartable sequence next to a flush. Its load faults once, and the kernel then restarts it,
 * but only if it runs at the addresses that its descriptor gives. Prints "ok", or ends with status
 * 77 where the C library has not registered with the kernel. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/rseq.h>

enum { PAGE = 4096, ROUNDS = 3 };

static long *tail, line[8];

static void allow_access(__attribute__((unused)) int signal_number) {
    mprotect(tail, PAGE, PROT_READ | PROT_WRITE);
}

/* Returns whether the sequence was restarted. */
__attribute__((noipa)) int append(void) {
    struct rseq *area = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);
    int restarted = 0;
    for (;;) {
        __asm__ goto(".pushsection __rseq_cs, \"aw\"; .balign 32\n"
                     "3: .long 0, 0; .quad 1f, 2f - 1f, 4f\n"
                     ".popsection\n"
                     "lea 3b(%%rip), %%rax; mov %%rax, %0\n"
                     "1: mov %1, %%rax; inc %%rax; mov %%rax, %1\n"
                     "2: .pushsection __rseq_failure, \"ax\"\n"
                     ".byte 0x0f, 0xb9, 0x3d; .long 0x53053053\n"
                     "4: jmp %l[aborted]\n"
                     ".popsection"
                     :
                     : "m"(area->rseq_cs), "m"(*tail)
                     : "rax", "memory", "cc"
                     : aborted);
        __builtin_ia32_clflush(line);
        __builtin_ia32_mfence();
        return restarted;
    aborted:
        restarted = 1;
    }
}

int main(void) {
    if (!__rseq_size)
        return 77;
    signal(SIGSEGV, allow_access);
    tail = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int restarts = 0;
    for (int i = 0; i < ROUNDS; i++) {
        mprotect(tail, PAGE, PROT_NONE);
        restarts += append();
        __builtin_ia32_clflush(line);
    }
    puts(restarts == ROUNDS && *tail == ROUNDS ? "ok" : "wrong");
}
