/* The routines that `bento patch --redirect` carries into a binary in place of its own helpers.
 *
 * Each has a section to itself, refers to nothing outside it, and runs off its end, where bento
 * adds the return. Each keeps every general and vector register, because a compiler that has seen
 * the helper may rely on any that the helper left alone. They save what they use in the red zone,
 * which is free at a function's entry. The legacy SSE forms leave the upper vector halves alone. */
    .intel_syntax noprefix

.macro routine name
    .section .text.\name, "ax", @progbits
.endm

/* What mfence gives, without its wait for flushes. */
.macro full_fence
    sfence
    lock or dword ptr [rsp], 0
.endm

/* Writes back the lines of rsi bytes at rdi. */
.macro flush_range
    test rsi, rsi /* an empty range's pointer may point anywhere */
    jz 3f
    mov [rsp - 8], rdi
    mov [rsp - 16], rsi
    add rsi, rdi
    and rdi, -64
1:  clwb [rdi]
    add rdi, 64
    cmp rdi, rsi
    jb 1b
    mov rdi, [rsp - 8]
    mov rsi, [rsp - 16]
3:
.endm

/* Copies rcx bytes, fewer than a line and within one, from rsi to rdi, and advances both. */
.macro copy_part_of_line
    test ecx, ecx
    jz 5f
    mov eax, edi
    or eax, ecx
    test al, 7
    jnz 2f
1:  mov rax, [rsi]
    movnti [rdi], rax
    add rsi, 8
    add rdi, 8
    sub ecx, 8
    jnz 1b
    jmp 5f
    /* No non-temporal store is narrow enough, so this goes through the cache. */
2:  cmp ecx, 8
    jb 3f
    mov rax, [rsi]
    mov [rdi], rax
    add rsi, 8
    add rdi, 8
    sub ecx, 8
    jnz 2b
    jmp 4f
3:  movzx eax, byte ptr [rsi]
    mov [rdi], al
    inc rsi
    inc rdi
    dec ecx
    jnz 3b
4:  clwb [rdi - 1]
5:
.endm

/* Copies rdx bytes from rsi to rdi, durably once a fence follows. */
.macro copy_range
    mov [rsp - 8], rdi
    mov [rsp - 16], rsi
    mov [rsp - 24], rdx
    mov [rsp - 32], rcx
    mov [rsp - 40], rax
    movups [rsp - 56], xmm0

    mov ecx, edi
    neg ecx
    and ecx, 63
    cmp rcx, rdx
    cmova ecx, edx
    sub rdx, rcx
    copy_part_of_line
    jmp 7f
6:
    .irp offset, 0, 16, 32, 48
    movdqu xmm0, [rsi + \offset]
    movntdq [rdi + \offset], xmm0
    .endr
    add rsi, 64
    add rdi, 64
    sub rdx, 64
7:  cmp rdx, 64
    jae 6b
    mov ecx, edx
    copy_part_of_line

    mov rdi, [rsp - 8]
    mov rsi, [rsp - 16]
    mov rdx, [rsp - 24]
    mov rcx, [rsp - 32]
    mov rax, [rsp - 40]
    movups xmm0, [rsp - 56]
.endm

/* The helper may have begun with a fence, or used clflush, which implies one; so all begin with
 * one. A full fence ahead of flushes also serves for an mfence after them. */

routine persist
    full_fence
    flush_range
    sfence

routine persist_line
    full_fence
    clwb [rdi]
    sfence

routine flush
    sfence
    flush_range

routine drain
    full_fence

routine copy
    sfence
    copy_range

routine copy_persist
    sfence
    copy_range
    full_fence

    .section .note.GNU-stack, "", @progbits
