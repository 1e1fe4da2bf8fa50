/* The routines that an output carries under --assume unordered-copies. routines.py holds their
 * bytes, and a test holds those to this source. None uses the stack.
 *
 * stream_copy and stream_set take the arguments of memcpy and memset, and in eax the widest usable
 * vector in bytes. Each either does nothing and returns r11 = 0, or does the whole job, with an
 * sfence first and non-temporal stores for the lines from r10 to r11. */
    .intel_syntax noprefix

    .set LINE, 64
    .set LEAST_ALIGNED, 256
    .set LEAST_UNALIGNED, 1024

.macro decline_if_short
    xor r11d, r11d
    cmp rdx, LEAST_UNALIGNED
    jae 1f
    mov r10d, edi
    or r10d, edx
    test r10b, LINE - 1
    jnz done
    cmp rdx, LEAST_ALIGNED
    jb done
1:
.endm

/* r10 and r11 bound the whole lines, and rdx becomes the end of the range. */
.macro begin
    sfence
    lea r10, [rdi + LINE - 1]
    and r10, -LINE
    add rdx, rdi
    mov r11, rdx
    and r11, -LINE
.endm

/* Ordinary stores from \from to \to, under a line and outside the streamed ones. `fetch` puts the
 * bytes for address rcx into xmm0 or r8b. */
.macro edge from, to, fetch_vector, fetch_byte
    mov rcx, \from
    lea r9, [\to - 16]
    cmp rcx, r9
    jg 3f
1:  \fetch_vector
    movups [rcx], xmm0
    add rcx, 16
    cmp rcx, r9
    jl 1b
    mov rcx, r9
    \fetch_vector
    movups [rcx], xmm0
    jmp 4f
2:  \fetch_byte
    mov [rcx], r8b
    inc rcx
3:  cmp rcx, \to
    jb 2b
4:
.endm

.macro lines store
1:  \store
    add rcx, LINE
    cmp rcx, r11
    jb 1b
.endm

.macro load_vector
    movups xmm0, [rcx + rsi]
.endm
.macro load_byte
    movzx r8d, byte ptr [rcx + rsi]
.endm
.macro nothing
.endm
.macro copy_64
    vmovdqu64 zmm16, [rcx + rsi]
    vmovntdq [rcx], zmm16
.endm
.macro copy_32
    .irp offset, 0, 32
    vmovdqu ymm0, [rcx + rsi + \offset]
    vmovntdq [rcx + \offset], ymm0
    .endr
.endm
.macro copy_16
    .irp offset, 0, 16, 32, 48
    movups xmm0, [rcx + rsi + \offset]
    movntps [rcx + \offset], xmm0
    .endr
.endm
.macro set_64
    vmovntdq [rcx], zmm16
.endm
.macro set_32
    vmovntdq [rcx], ymm0
    vmovntdq [rcx + 32], ymm0
.endm
.macro set_16
    .irp offset, 0, 16, 32, 48
    movntps [rcx + \offset], xmm0
    .endr
.endm

    .text
    .globl stream_copy, stream_set, persist_rest
stream_copy:
    decline_if_short
    mov r10, rdi /* the ranges may not overlap */
    sub r10, rsi
    cmp r10, rdx
    jb done
    neg r10
    cmp r10, rdx
    jb done
    begin
    sub rsi, rdi
    edge rdi, r10, load_vector, load_byte
    edge r11, rdx, load_vector, load_byte
    mov rcx, r10
    cmp eax, 32
    mov rax, rdi
    jb 6f
    je 5f
    lines copy_64
done:
    ret
5:  lines copy_32
    vzeroupper
    ret
6:  lines copy_16
    ret

    .balign 16, 0xcc
stream_set:
    decline_if_short
    begin
    movzx r8d, sil
    imul r8d, r8d, 0x01010101
    movd xmm0, r8d
    pshufd xmm0, xmm0, 0
    edge rdi, r10, nothing, nothing
    edge r11, rdx, nothing, nothing
    mov rcx, r10
    cmp eax, 32
    mov rax, rdi
    jb 6f
    je 5f
    vpbroadcastd zmm16, r8d
    lines set_64
    ret
5:  vinsertf128 ymm0, ymm0, xmm0, 1
    lines set_32
    vzeroupper
    ret
6:  lines set_16
    ret

/* pmem_persist, for the lines of rsi bytes at rdi that do not lie from r10 to r11. */
    .balign 16, 0xcc
persist_rest:
    test rsi, rsi
    jz 4f
    add rsi, rdi
    and rdi, -LINE
1:  cmp rdi, r10
    jb 2f
    cmp rdi, r11
    jae 2f
    mov rdi, r11
    jmp 3f
2:  clwb [rdi]
    add rdi, LINE
3:  cmp rdi, rsi
    jb 1b
4:  sfence
    ret

    .section .note.GNU-stack, "", @progbits
