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

#ifdef SPLIT_STACK
/* The stepper's own stack is large enough, and __morestack would block its traps. */
static __attribute__((constructor)) void lift_stack_limit(void) {
    __asm__ volatile("movq $0, %fs:0x70");
}
#endif
