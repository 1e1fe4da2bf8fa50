/* What every random C program starts with. It includes no system header but setjmp.h, because
 * parsing them would cost more than compiling the program. */
#pragma once
#include "stepper.h"

#include <setjmp.h>

typedef unsigned long word;
typedef word __attribute__((may_alias)) any_word;

#define AT(address) (*(any_word *)(address))
#define CLFLUSH(address) __builtin_ia32_clflush(address)
#define CLFLUSHOPT(address) __asm__ volatile("clflushopt %0" : "+m"(*(char *)(address))::"memory")
#define CLWB(address) __asm__ volatile("clwb %0" : "+m"(*(char *)(address))::"memory")
#define SFENCE() __builtin_ia32_sfence()
#define MFENCE() __builtin_ia32_mfence()
#define STREAM(address, value) __asm__ volatile("movnti %1, %0" : "=m"(AT(address)) : "r"(value))
#define EACH_LINE(line, start, size)                                                               \
    for (char *line = (char *)((word)(start) & -64); line < (start) + (size); line += 64)
#define NOINLINE __attribute__((noinline))

typedef void helper(char *start, word size);

static jmp_buf recovery UNUSED;

static UNUSED NOINLINE __attribute__((cold)) void rare(word value) { shared[3] += value; }
static UNUSED NOINLINE void give_up(void) { longjmp(recovery, 1); }
static UNUSED NOINLINE void change_escaped(word value) { AT(shared[16]) = value; }

/* No page is mapped on either side of the pool. */
#define POOL_START(pm) ((char *)((word)(pm) & -4096) - 4096)
#define POOL_END(pm) (POOL_START(pm) + 16384)

#ifdef __clang__
#define KEEPS_REGISTERS __attribute__((preserve_most))
#else
#define KEEPS_REGISTERS __attribute__((ms_abi))
#endif

#ifdef __cplusplus
/* The unwinder is not stepped: it is slow, and its work depends on where code lies. */
static UNUSED NOINLINE __attribute__((naked)) void stop_stepping(void) {
    __asm__("pushf; andw $~0x100, (%rsp); popf; ret");
}
static UNUSED NOINLINE __attribute__((naked)) void step_again(void) {
    __asm__("pushf; orw $0x100, (%rsp); popf; ret");
}
#define THROW(value) (stop_stepping(), throw(word)(value))

static UNUSED NOINLINE void throw_if_odd(word value) {
    if (value & 1)
        THROW(value);
}

struct persists_on_exit {
    char *place;
    ~persists_on_exit() {
        AT(place) += 1;
        CLFLUSH(place);
        SFENCE();
    }
};
#endif

#ifdef SPLIT_STACK
/* The stepper's own stack is large enough, and __morestack would block its traps. */
static __attribute__((constructor)) void lift_stack_limit(void) {
    __asm__ volatile("movq $0, %fs:0x70");
}
#endif
