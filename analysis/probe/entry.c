/* Where the stubs of bento/running/tracers/stubs.py enter the probe. */
#include "arena.h"
#include "kernel.h"
#include "probe.h"

/* The stack, as the stub and then the entry below have pushed it. */
struct saved {
    uint64_t flags, rbp, r11, r10, r9, r8, rsi, rdx, rcx, rax;
    uint64_t return_address, kind, pc, address, rdi;
    uint8_t red_zone[128];
};

void probe_dispatch(const struct saved *saved);

/* lahf and seto keep the arithmetic flags at a fraction of the cost of pushf and popf. */
__asm__(".pushsection .text.entry, \"ax\"\n"
        ".globl probe_entry\n"
        "probe_entry:\n"
        ".irp register, rax, rcx, rdx, rsi, r8, r9, r10, r11, rbp\n"
        "    push %\\register\n"
        ".endr\n"
        "    lahf\n"
        "    seto %al\n"
        "    push %rax\n"
        "    mov %rsp, %rdi\n"
        "    call probe_dispatch\n"
        "    pop %rax\n"
        "    add $127, %al\n"
        "    sahf\n"
        ".irp register, rbp, r11, r10, r9, r8, rsi, rdx, rcx, rax\n"
        "    pop %\\register\n"
        ".endr\n"
        "    ret\n"
        ".popsection\n");

void probe_dispatch(const struct saved *saved) {
    uint64_t kind = saved->kind, address = saved->address;
    if (kind >= PROBE_IN_FS) {
        address += segment_base(kind & PROBE_IN_FS ? ARCH_GET_FS : ARCH_GET_GS);
        kind %= PROBE_IN_FS;
    }
    if (kind <= PROBE_NON_TEMPORAL)
        probe_instruction(kind, address, saved->pc, (uint64_t)(saved + 1), saved->rbp);
    else if (kind == PROBE_SYSCALL)
        probe_syscall(saved->rax, (uint64_t[]){saved->rdi, saved->rsi, saved->rdx, saved->r10});
    else if (kind == PROBE_AFTER_SYSCALL)
        probe_after_syscall();
    else if (kind == PROBE_DLOPEN)
        probe_dlopen((const char *)saved->rdi);
    else
        probe_dlclose();
}
