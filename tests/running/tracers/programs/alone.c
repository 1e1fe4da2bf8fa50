/* Scenes that print what a program can notice of its surroundings. */
#define _GNU_SOURCE
#include <errno.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>

#include "pm.h"

#define FLIP_ALIGNMENT_CHECK()                                                                     \
    __asm__ volatile("sub $128, %%rsp; pushf; xorl $0x40000, (%%rsp); popf; add $128, %%rsp"       \
                     :                                                                             \
                     :                                                                             \
                     : "cc", "memory")

static volatile uint64_t *pool;
static volatile int ticks;
static sigjmp_buf after_fault;

static void tick(int number) { ticks += number != 0; }

static void leave_fault(int number) {
    FLIP_ALIGNMENT_CHECK();
    siglongjmp(after_fault, number);
}

static void aligns(void) {
    char *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);
    memcpy(code + 1, "\x90\x90\x90\x90\x90\x90\x90\x90\xb8\7\0\0\0\xc3", 14); /* returns 7 */
    signal(SIGUSR1, tick), signal(SIGBUS, leave_fault);
    long result = SYS_tkill, thread = gettid();
    int fault = sigsetjmp(after_fault, 1);
    if (!fault) {
        FLIP_ALIGNMENT_CHECK();
        pool[8] = ((int (*)(void))(code + 1))();
        CLFLUSH(&pool[8]);
        __asm__ volatile("syscall" : "+a"(result) : "D"(thread), "S"(SIGUSR1) : "rcx", "r11");
        __asm__ volatile("movl $1, 1(%0)" : : "r"(pool + 16) : "memory");
    }
    printf("%lu %d %d\n", pool[8], ticks, fault);
}

static void ticks_fast(void) {
    struct stat status;
    int failures = 0, log = open("log", O_WRONLY | O_CREAT, 0600);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
    for (int i = 0; i < 200; i++) {
        pool[8] = i;
        CLFLUSH(&pool[8]);
        failures += write(log, "x", 1) != 1 || rename("log", "log2") || rename("log2", "log") ||
                    stat("log", &status) || status.st_size != i + 1;
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    printf("%d failures\n", failures);
}

static void datagrams(void) {
    struct sockaddr_un address = {AF_UNIX, "socket"};
    int ours = socket(AF_UNIX, SOCK_DGRAM, 0), theirs = socket(AF_UNIX, SOCK_DGRAM, 0);
    REQUIRE(!bind(ours, (void *)&address, sizeof address));
    REQUIRE(sendto(theirs, "datagram", 8, 0, (void *)&address, sizeof address) == 8);
    printf("%zd %s\n", recv(ours, (void *)&pool[8], 9, 0), (char *)&pool[8]);
    CLFLUSH(&pool[8]);
}

static void limits(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_CORE, &limit);
    limit.rlim_cur = limit.rlim_max;
    REQUIRE(!setrlimit(RLIMIT_CORE, &limit));
    REQUIRE(!setrlimit(RLIMIT_AS, &(struct rlimit){200 << 20, 300 << 20}));
    getrlimit(RLIMIT_AS, &limit);
    printf("%lu %lu %d %d\n", limit.rlim_cur, limit.rlim_max, !malloc(100 << 20), !malloc(1 << 30));
}

static void fills_descriptors(void) {
    int last = 0;
    for (int next; (next = dup(0)) >= 0;)
        last = next;
    close(last);
    printf("%d\n", last);
}

static void maps_pools(void) {
    char name[32];
    for (int i = 0; i < 300; i++) {
        sprintf(name, "pool%d", i);
        volatile uint64_t *each = map_pool(name);
        *each = 1;
        CLFLUSH(each);
    }
}

static void prefetches(void) {
    __asm__ volatile(
        "prefetchw (%0); prefetcht0 (%0); prefetchnta 64(%0); prefetchw 0" ::"r"(pool));
}

static void prefers_rings(void) {
    char parameters[256] = "";
    long ring = syscall(SYS_io_uring_setup, 4, parameters), error = errno;
    printf("%d %d\n", ring < 0 && error == ENOSYS,
           syscall(SYS_io_setup, 1, &(long){0}) && errno == ENOSYS);
}

/* Kernel AIO, since containers forbid io_uring. */
static void needs_aio(void) { REQUIRE(!syscall(SYS_io_setup, 1, &(long){0})); }

static void is_from_the_future(void) { printf("%ld\n", syscall(SYS_uselib, "") + syscall(999)); }

int main(int argc, char **argv) {
    REQUIRE(argc >= 3);
    pool = map_pool(argv[2]);
    *pool = 1;
    CLFLUSH(pool);
#define SCENE(name) (strcmp(argv[1], #name) ? (void)0 : name())
    SCENE(aligns), SCENE(ticks_fast), SCENE(datagrams), SCENE(limits), SCENE(fills_descriptors);
    SCENE(maps_pools), SCENE(prefetches), SCENE(prefers_rings), SCENE(needs_aio);
    SCENE(is_from_the_future);
    struct sockaddr_un address = {AF_UNIX, "served"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (argc > 3 && !bind(listener, (void *)&address, sizeof address) && !listen(listener, 1))
        unlink(address.sun_path), pause();
}
