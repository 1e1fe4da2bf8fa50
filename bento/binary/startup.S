/* The code that runs once when a patched file starts. startup.py carries its bytes, and a test
 * holds them to this source. It keeps every register and the flags, and calls no library. */
    .intel_syntax noprefix

    /* bento's data */
    .set CPU, 0
    .set CACHES, 4
    .set VECTORS, 8
    .set WORDS, 64

    /* The parameters, which follow the code */
    .set OWN_ADDRESS, 0
    .set DATA_ADDRESS, 8
    .set WORD_COUNT, 16
    .set ASKS_KERNEL, 20
    .set TABLE, 24

    .set SYS_READ, 0
    .set SYS_CLOSE, 3
    .set SYS_GETDENTS64, 217
    .set SYS_OPENAT, 257
    .set OPEN_FLAGS, 0x80000 /* O_RDONLY | O_CLOEXEC */
    .set ENOENT, 2
    .set ENTRY_LENGTH, 16 /* in struct linux_dirent64 */
    .set ENTRY_NAME, 19
    .set LISTING_SIZE, 512

    /* A kind of device: its folder, the first three letters of its name, and its domain's file */
    .set KIND_PREFIX, 24
    .set KIND_FILE, 28
    .set KIND_SIZE, 56
    .macro kind folder, prefix, file
0:  .asciz "\folder"
    .org 0b + KIND_PREFIX
    .asciz "\prefix"
    .asciz "\file"
    .org 0b + KIND_SIZE
    .endm

    .text
from_entry:
    endbr64
    call start
    .byte 0xe9 /* jmp to the original entry point */
    .long 0
    .balign 16, 0xcc
from_init:
    endbr64
    call start
    .byte 0xe9 /* jmp to the original DT_INIT, or on to the ret */
    .long 0
    ret
    .balign 16, 0xcc

start:
    pushfq
    .irp r, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13
    push \r
    .endr
    lea rsi, [rip + parameters]
    mov rdi, rsi
    sub rdi, [rsi + OWN_ADDRESS] /* the load bias */
    mov rbp, [rsi + DATA_ADDRESS]
    add rbp, rdi
    cmp byte ptr [rbp + VECTORS], 0 /* a file that is both program and library comes twice */
    jne done

    mov ecx, [rsi + WORD_COUNT]
1:  sub ecx, 1
    jb 2f
    mov rax, [rsi + TABLE + rcx * 8]
    add rax, rdi
    mov [rbp + WORDS + rcx * 8], rax
    jmp 1b

2:  mov byte ptr [rbp + VECTORS], 16
    xor eax, eax
    cpuid
    mov r12d, 2
    cmp ebx, 0x68747541 /* "Auth"enticAMD */
    je 3f
    cmp ebx, 0x6f677948 /* "Hygo"nGenuine */
    je 3f
    mov r12d, 1
3:  xor edi, edi /* the features of leaf 7 */
    cmp eax, 7
    jb 4f
    mov eax, 7
    xor ecx, ecx
    cpuid
    mov edi, ebx
4:  mov eax, 1
    cpuid
    not ecx
    test ecx, 3 << 27 /* OSXSAVE and AVX */
    jnz 5f
    xor ecx, ecx
    xgetbv
    not eax
    test al, 0x06 /* the kernel saves ymm registers */
    jnz 5f
    mov byte ptr [rbp + VECTORS], 32
    test al, 0xe0 /* and zmm registers */
    jnz 5f
    bt edi, 16 /* AVX512F */
    jnc 5f
    mov byte ptr [rbp + VECTORS], 64

5:  bt edi, 24 /* CLWB */
    jnc done
    cmp dword ptr [rsi + ASKS_KERNEL], 0
    je 6f
    call ask_kernel
    lock or [rbp + CACHES], r13d /* another thread may be counting a deep flush here */
6:  mov [rbp + CPU], r12b
done:
    .irp r, r13, r12, r11, r10, r9, r8, rbp, rdi, rsi, rdx, rcx, rbx, rax
    pop \r
    .endr
    popfq
    ret

/* r13d = 1 if the machine's devices can be seen, and each that may hold a pool has persistent
 * caches. It is 0 if not, or on any error. */
ask_kernel:
    xor r13d, r13d
    lea rsi, [rip + kinds] /* the bus for PM, or else the one that every real kernel has */
    call open_at
    jns 1f
    lea rsi, [rip + processors]
    call open_at
    js 9f
1:  call close
    push r14
    lea r14, [rip + kinds]
2:  call check_kind
    test r13d, r13d
    jz 3f
    add r14, KIND_SIZE
    cmp byte ptr [r14], 0
    jne 2b
3:  pop r14
9:  ret

/* r13d = 1 if each device of the kind at r14 has persistent caches, or there is none. */
check_kind:
    mov rsi, r14
    call open_at
    cmp eax, -ENOENT
    sete r13b
    test eax, eax
    js 9f
    mov ebx, eax
    sub rsp, LISTING_SIZE + 16
2:  mov edi, ebx
    mov rsi, rsp
    mov edx, LISTING_SIZE
    mov eax, SYS_GETDENTS64
    syscall
    test eax, eax
    setz r13b
    jle 8f
    mov r8, rsp /* the entry */
    lea r9, [rsp + rax]
3:  lea rsi, [r8 + ENTRY_NAME]
    mov eax, [rsi]
    and eax, 0xffffff
    cmp eax, [r14 + KIND_PREFIX]
    jne 4f
    mov edi, ebx
    call open_at
    js 8f
    mov edi, eax
    lea rsi, [r14 + KIND_FILE]
    call open_at /* the kernel hides this file where it knows no domain */
    mov r10d, eax
    mov eax, edi
    call close
    test r10d, r10d
    js 8f
    mov edi, r10d
    lea rsi, [rsp + LISTING_SIZE]
    mov qword ptr [rsi], 0
    mov qword ptr [rsi + 8], 0
    mov edx, 16
    mov eax, SYS_READ
    syscall
    mov eax, edi
    call close
    mov rax, [rip + cpu_cache]
    cmp rax, [rsi]
    jne 8f
    cmp qword ptr [rsi + 8], 0x0a65 /* "e\n" */
    je 4f
    cmp qword ptr [rsi + 8], 0x65
    jne 8f
4:  movzx eax, word ptr [r8 + ENTRY_LENGTH]
    add r8, rax
    cmp r8, r9
    jb 3b
    jmp 2b
8:  add rsp, LISTING_SIZE + 16
    mov eax, ebx
close:
    mov edi, eax
    mov eax, SYS_CLOSE
    syscall
9:  ret

/* Opens the path in rsi, under the folder in edi if it is relative. The sign flag means failure. */
open_at:
    mov edx, OPEN_FLAGS
    mov eax, SYS_OPENAT
    syscall
    test eax, eax
    ret

    .balign 8, 0xcc
cpu_cache:
    .ascii "cpu_cach"
kinds:
    kind "/sys/bus/nd/devices", "reg", "persistence_domain"
    kind "/sys/bus/cxl/devices", "reg", "persistence_domain"
    /* Device-dax is safe only below a region. Older kernels list it as a class, a level deeper. */
    kind "/sys/bus/dax/devices", "dax", "../../persistence_domain"
    kind "/sys/class/dax", "dax", "../../../persistence_domain"
    .byte 0
processors:
    .asciz "/sys/bus/cpu/devices/cpu0"
    .balign 8, 0
parameters:

    .section .note.GNU-stack, "", @progbits
