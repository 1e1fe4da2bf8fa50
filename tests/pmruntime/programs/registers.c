/* Calls helpers that keep every register, as a compiler may assume, and reports any that changes.
 * The helpers do nothing, so the copies come out right only once they are redirected. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

struct registers {
    uint64_t general[15];
    unsigned char vector[16][32];
} before, after;
enum { RDX = 3, RSI = 4, RDI = 5 };

void (*helper)(void);
void call_helper(void), wide(void), narrow(void);

__asm__(
    ".macro each_register base, move\n"
    ".set offset, 0\n"
    ".irp name, rax,rbx,rcx,rdx,rsi,rdi,rbp,r8,r9,r10,r11,r12,r13,r14,r15\n"
    "  \\move movq, \\base+offset(%rip), %\\name\n"
    "  .set offset, offset + 8\n"
    ".endr\n"
    ".irp number, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
    "  \\move vmovdqu, \\base+offset(%rip), %ymm\\number\n"
    "  .set offset, offset + 32\n"
    ".endr\n"
    ".endm\n"
    ".macro load op, memory, register\n \\op \\memory, \\register\n .endm\n"
    ".macro save op, memory, register\n \\op \\register, \\memory\n .endm\n"
    ".macro function name\n .p2align 4\n .globl \\name\n .type \\name, @function\n\\name:\n .endm\n"
    ".text\n"
    "function call_helper\n"
    ".irp name, rbx,rbp,r12,r13,r14,r15\n push %\\name\n .endr\n"
    "each_register before, load\n"
    "call *helper(%rip)\n"
    "each_register after, save\n"
    ".irp name, r15,r14,r13,r12,rbp,rbx\n pop %\\name\n .endr\n"
    "vzeroupper\n ret\n .size call_helper, .-call_helper\n"
    "function wide\n test %rdi, %rsi\n test %rdx, %rdx\n ret\n .size wide, .-wide\n"
    "function narrow\n test %rdi, %rdi\n test %esi, %edx\n ret\n .size narrow, .-narrow\n");

static int fail(const char *what, size_t offset, size_t length) {
    printf("%s at offset %zu, length %zu\n", what, offset, length);
    return 1;
}

/* Arguments: wide or narrow, then copies or flushes. */
int main(int argc, char **argv) {
    int is_narrow = argc == 3 && strcmp(argv[1], "narrow") == 0;
    int copies = argc == 3 && strcmp(argv[2], "copies") == 0;
    helper = is_narrow ? narrow : wide;
    /* The page after the destination is not mapped, so a flush too many faults. */
    char *page = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(page + 4096, 4096);
    char source[300], expected[4096];
    for (size_t index = 0; index < sizeof source; index++)
        source[index] = (char)(index % 251 + 1);
    for (size_t index = 0; index < sizeof before; index++)
        ((unsigned char *)&before)[index] = (unsigned char)(index * 13 + 5);

    for (size_t gap = 0; gap < 70; gap++) {
        for (size_t length = !gap; length < 280; length++) {
            size_t offset = 4096 - gap - length;
            memset(page, 0, 4096);
            memcpy((char *)memset(expected, 0, 4096) + offset, source + 1, copies ? length : 0);
            before.general[RDI] = (uintptr_t)page + offset;
            before.general[RSI] = (uintptr_t)source + 1;
            before.general[copies ? RDX : RSI] = length | (is_narrow ? 0xabcdULL << 32 : 0);
            call_helper();
            if (memcmp(&before, &after, sizeof before) != 0)
                return fail("a register changed", offset, length);
            if (memcmp(page, expected, 4096) != 0)
                return fail("wrong bytes", offset, length);
        }
    }
}
