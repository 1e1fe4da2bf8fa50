/* Usage: PROGRAM LOG INPUT...
 *
 * Calls each registered case with each input under the trap flag, and logs the registers and the
 * code at every instruction. The traps are delivered on the case's own stack, so anything kept
 * below the red zone is destroyed, as a real signal would destroy it. execution.py reads the log.
 */
#define _GNU_SOURCE
#include "stepper.h"

#include <err.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <ucontext.h>
#include <unistd.h>

/* Fixed, so that runs compare; within reach of 32-bit addressing, but not of a trampoline. */
#define POOL ((unsigned char *)0xe0000000)
#define STACK ((unsigned char *)0xe1000000)
enum { POOL_SIZE = 1 << 14, STACK_SIZE = 1 << 18, PAGE = 4096, MAX_STEPS = 200000 };
enum { TRAP_FLAG = 0x100 };

struct step {
    uint64_t registers[REG_RIP + 1];
    unsigned char code[16];
};

static struct {
    char name[96];
    uint64_t input, steps, shared, fs_base, digest;
} header;
static struct step *steps;

unsigned long shared[64] __attribute__((aligned(PAGE)));
extern struct step_case __start_cases[], __stop_cases[];

void step_call(unsigned char *pm, unsigned long input, case_function *function, void *stack);
extern const char step_returned[];
__asm__(".pushsection .text\n"
        ".type step_call, @function\n"
        "step_call:\n"
        ".irp r, rbx, rbp, r12, r13, r14, r15; push %\\r; .endr\n"
        "mov %rsp, -8(%rcx); mov %rdx, -16(%rcx); lea -16(%rcx), %rsp\n"
        "lea 8(%rdi), %rdx; lea 128(%rdi), %rcx\n"
        ".irp r, rax, rbx, rbp, r8, r9, r10, r11, r12, r13, r14, r15; mov $7, %\\r; .endr\n"
        "pxor %xmm0, %xmm0; pxor %xmm1, %xmm1\n"
        "push $0x302; popf\n"
        "call *(%rsp)\n"
        "step_returned: mov 8(%rsp), %rsp\n"
        ".irp r, r15, r14, r13, r12, rbp, rbx; pop %\\r; .endr\n"
        "ret\n"
        ".size step_call, . - step_call\n"
        ".popsection");

static void give_up(int signal_number) {
    errx(3, "signal %d in %s(%lu) at step %lu", signal_number, header.name, header.input,
         header.steps);
}

static void log_step(const greg_t *registers) {
    if (header.steps == MAX_STEPS)
        give_up(SIGXCPU);
    struct step *step = &steps[header.steps++];
    memcpy(step->registers, registers, sizeof step->registers);
    unsigned char *code = (unsigned char *)registers[REG_RIP];
    size_t size = PAGE - (uintptr_t)code % PAGE;
    memcpy(step->code, code, size < sizeof step->code ? size : sizeof step->code);
    /* The next page may not be readable. */
    struct iovec to = {step->code, sizeof step->code}, from = {code, sizeof step->code};
    if (size < sizeof step->code)
        process_vm_readv(getpid(), &to, 1, &from, 1, 0);
}

#ifdef UNWIND_EVERY_STEP
#include <unwind.h>

/* Succeeds at step_call's frame, if the registers that it set have been restored. */
static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *frame, void *arrived) {
    enum { DWARF_RBX = 3, DWARF_RBP = 6 };
    if (_Unwind_GetIP(frame) == (uintptr_t)step_returned)
        *(int *)arrived =
            _Unwind_GetGR(frame, DWARF_RBX) == 7 && _Unwind_GetGR(frame, DWARF_RBP) == 7;
    return _URC_NO_REASON;
}

static void check_unwinding(const greg_t *registers) {
    int arrived = 0;
    _Unwind_Backtrace(visit_frame, &arrived);
    if (!arrived)
        errx(4, "cannot unwind from %llx in %s", registers[REG_RIP], header.name);
}
#else
static void check_unwinding(UNUSED const greg_t *registers) {}
#endif

static void on_trap(UNUSED int signal_number, UNUSED siginfo_t *info, void *context) {
    greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
    log_step(r);
    check_unwinding(r);
    /* No trap follows a system call, which would hide the next instruction. */
    while (memcmp((void *)r[REG_RIP], "\x0f\x05", 2) == 0) {
        r[REG_RAX] = syscall(r[REG_RAX], r[REG_RDI], r[REG_RSI], r[REG_RDX], r[REG_R10], r[REG_R8],
                             r[REG_R9]);
        r[REG_RIP] += 2;
        log_step(r);
    }
    if (r[REG_RIP] == (greg_t)step_returned)
        r[REG_EFL] &= ~TRAP_FLAG;
}

static void *map(void *address, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED_NOREPLACE : 0);
    void *memory = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED)
        err(3, "mmap");
    return memory;
}

static uint64_t digest(uint64_t hash, const unsigned char *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ bytes[i]) * 0x100000001b3;
    return hash;
}

static void run_case(const struct step_case *test, unsigned long input, FILE *log) {
    for (size_t i = 0; i < POOL_SIZE; i++)
        POOL[i] = (unsigned char)(i * 37 + i / 251);
    memset(shared, 0, sizeof shared);
    memset(&header, 0, sizeof header);
    snprintf(header.name, sizeof header.name, "%s", test->name);
    header.input = input;
    header.shared = (uintptr_t)shared;
    __asm__("mov %%fs:0, %0" : "=r"(header.fs_base));
    step_call(POOL + PAGE + (input & 56), input, test->function, STACK + STACK_SIZE);
    header.digest = digest(digest(0, POOL, POOL_SIZE), (unsigned char *)shared, sizeof shared);
    fwrite(&header, sizeof header, 1, log);
    fwrite(steps, sizeof *steps, header.steps, log);
}

int main(int argc, char **argv) {
    FILE *log = argc > 2 ? fopen(argv[1], "wb") : NULL;
    if (!log)
        errx(2, "usage: %s LOG INPUT...", argv[0]);
    map(POOL, POOL_SIZE);
    map(STACK, STACK_SIZE);
    steps = map(NULL, MAX_STEPS * sizeof *steps);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    signal(SIGSEGV, give_up);
    signal(SIGILL, give_up);
    for (const struct step_case *test = __start_cases; test < __stop_cases; test++)
        for (int i = 2; i < argc; i++)
            run_case(test, strtoul(argv[i], NULL, 0), log);
    return fclose(log) != 0;
}
