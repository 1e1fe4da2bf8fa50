/* Crossings between translated code and the probe's C code, and system calls that C cannot make. */
#include <asm/unistd.h>

#include "offsets.h"

#define SAVED(number) %gs:AT_REGISTER(number)

.macro function name
    .globl \name
    .hidden \name
\name:
.endm

/* lahf and seto keep the arithmetic flags at a fraction of the cost of pushf and popf. */
.macro save_caller_registers
    mov %rax, SAVED(0)
    mov %rdx, SAVED(2)
    mov %rbp, SAVED(5)
    mov %rsi, SAVED(6)
    mov %rdi, SAVED(7)
    .irp number, 8, 9, 10, 11
    mov %r\number, SAVED(\number)
    .endr
    lahf
    seto %al
    mov %rax, %gs:AT_STATUS_FLAGS
    pushf
    pop %rax
    and $DIRECTION_FLAG | ALIGNMENT_FLAG, %eax
    mov %eax, %gs:AT_RARE_FLAGS
    jz 1f
    call clear_rare_flags
1:  mov %gs:AT_SELF, %rdi
.endm

/* With a signal pending, the trap flag leads on to the start of the next instruction. */
.macro restore_caller_registers
    mov %gs:AT_PENDING, %eax
    or %gs:AT_RARE_FLAGS, %eax
    jz 1f
    call restore_rare_flags
1:  mov %gs:AT_STATUS_FLAGS, %rax
    add $127, %al
    sahf
    mov SAVED(0), %rax
    mov SAVED(1), %rcx
    mov SAVED(2), %rdx
    mov SAVED(6), %rsi
    mov SAVED(7), %rdi
    .irp number, 8, 9, 10, 11
    mov SAVED(\number), %r\number
    .endr
.endm

/* Translated code has saved rcx and rsp, and calls on the probe's stack with the point in rcx. */
.macro recorder_call name
    .p2align 4
function call_\name
    save_caller_registers
    mov %rcx, %rsi
    push %rax
    call \name
    pop %rax
    restore_caller_registers
    ret
.endm

.macro leave_translated_code handler
    mov %rsp, SAVED(4)
    mov %gs:AT_STACK, %rsp
    save_caller_registers
    mov %rbx, SAVED(3)
    .irp number, 12, 13, 14, 15
    mov %r\number, SAVED(\number)
    .endr
    mov %rcx, %rsi
    call \handler
    mov %rax, %gs:AT_RESUME
.endm

    .text
function crossing_start
    recorder_call on_flush
    recorder_call on_fence
    recorder_call before_store
    recorder_call after_store
    recorder_call before_load
    recorder_call after_load

clear_rare_flags:
    pushf
    andl $~(DIRECTION_FLAG | ALIGNMENT_FLAG), (%rsp)
    popf
    ret

restore_rare_flags:
    mov %gs:AT_RARE_FLAGS, %eax
    pushf
    or %eax, (%rsp)
    popf
    cmpl $0, %gs:AT_PENDING
    je 1f
    pushf
    orl $TRAP_FLAG, (%rsp)
    popf
1:  ret

/* An indirect branch has saved rax and rcx, and has its target in rcx. */
function enter_for_lookup
    mov SAVED(0), %rax
    leave_translated_code on_lookup
    jmp resume_program

function enter_for_exit
    mov %rcx, SAVED(1)
    leave_translated_code on_exit_taken
    jmp resume_program

function resume_on_own_stack
    mov %gs:AT_STACK, %rsp
function resume_program
    restore_caller_registers
    mov SAVED(3), %rbx
    mov SAVED(5), %rbp
    .irp number, 12, 13, 14, 15
    mov SAVED(\number), %r\number
    .endr
    mov SAVED(4), %rsp
function crossing_jump
    jmp *%gs:AT_RESUME
function crossing_end

.macro load_call
    mov (%rdi), %rax
    mov 16(%rdi), %rsi
    mov 24(%rdi), %rdx
    mov 32(%rdi), %r10
    mov 40(%rdi), %r8
    mov 48(%rdi), %r9
    mov 8(%rdi), %rdi
.endm

/* A signal from call_check to call_instruction, where the kernel also puts a call that is to be
 * restarted, moves the thread to call_interrupted. */
function call_for_program
    load_call
function call_check
    cmpl $0, %gs:AT_PENDING
    jne call_interrupted
function call_instruction
    syscall
    ret
function call_interrupted
    mov $INTERRUPTED, %rax
    ret

/* The child may be on its parent's stack, so it touches none before it has its own. */
function clone_for_program
    push %rbx
    push %rbp
    mov %rsi, %rbx
    mov %rsp, %rbp
    load_call
    syscall
    test %rax, %rax
    jz 1f
    pop %rbp
    pop %rbx
    ret
1:  cmp %rsp, %rbp
    je 1f
    mov %rsp, AT_REGISTER(4)(%rbx)
1:  mov AT_STACK(%rbx), %rsp
    mov %rbx, %rdi
    call begin_child

/* Another thread may take the context, and the stack in it, as soon as it is marked as free. */
function exit_thread
    mov $__NR_exit, %eax
    movl $1, (%rsi)
    syscall

/* The kernel leaves alignment checks on for a handler. */
function enter_for_signal
    call clear_rare_flags
    jmp on_signal

function restore_context
    mov %rdi, %rsp
function return_from_signal
    mov $__NR_rt_sigreturn, %eax
    syscall

function _start
    mov %rsp, %rdi
    call start_probe

    .section .note.GNU-stack, "", @progbits
