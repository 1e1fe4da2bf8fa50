/* Each way to load from a pool, at an offset of its own. Usage: loads forms|spin POOL */
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

static char *pool;
static sigjmp_buf after_fault;

#define RUN(code)                                                                                  \
    __asm__ volatile(code : : "b"(pool) : "rax", "rcx", "rdx", "rsi", "rdi", "xmm0", "memory", "cc")

static void on_fault(int number) { siglongjmp(after_fault, number); }

static void forms(void) {
    static char elsewhere[64];
    RUN("movzbl 1(%%rbx), %%eax");
    RUN("mov $2, %%ecx; cmpw $0, (%%rbx,%%rcx,4)");
    RUN("movdqu 60(%%rbx), %%xmm0");
    RUN("addl $1, 128(%%rbx)");
    RUN("mov $1, %%eax; lock cmpxchg %%rcx, 136(%%rbx)");
    RUN("mov $130, %%eax; bt %%rax, 192(%%rbx)");
    RUN("lea -128(%%rsp), %%rsp; push 256(%%rbx); pop %%rax; lea 128(%%rsp), %%rsp");
    RUN("lea 320(%%rbx), %%rsi; lodsl");
    __asm__ volatile("lea 384(%%rbx), %%rsi; mov %1, %%rdi; mov $5, %%ecx; rep movsq"
                     :
                     : "b"(pool), "r"(elsewhere)
                     : "rcx", "rsi", "rdi", "memory");
    RUN("movb $1, 451(%%rbx); lea 448(%%rbx), %%rsi; lea 512(%%rbx), %%rdi; mov $50, %%ecx;"
        "repe cmpsb");
    RUN("lea 700(%%rbx), %%rax; prefetcht0 700(%%rbx); nopl 700(%%rbx); movq $1, 704(%%rbx)");
    signal(SIGFPE, on_fault);
    if (!sigsetjmp(after_fault, 1))
        RUN("divl 768(%%rbx)");
    if (writev(1, (struct iovec[]){{elsewhere, 1}, {pool + 832, 3}}, 2) != 4)
        _exit(1);
}

static void *set_flag(void *unused) {
    usleep(50000);
    *(volatile char *)pool = 1;
    return unused;
}

int main(int argc, char **argv) {
    int file = open(argv[argc - 1], O_RDWR | O_CREAT, 0666);
    if (ftruncate(file, 4096))
        return 1;
    pool = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!strcmp(argv[1], "forms"))
        return forms(), 0;
    pthread_t setter;
    pthread_create(&setter, NULL, set_flag, NULL);
    while (!*(volatile char *)pool)
        continue;
    return pthread_join(setter, NULL);
}
