/* Usage: scenes SCENE POOL [ARGUMENT]. Each scene executes a known number of flushes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "pm.h"

void library_persist(volatile void *address);

static volatile uint64_t *pool;
static char **arguments;
static volatile int flag;

__attribute__((noinline)) void persist(volatile void *address) {
    CLFLUSH(address);
    MFENCE();
}

__attribute__((noinline)) void update(int line, int times) {
    for (int i = 0; i < times; i++) {
        pool[line * 8]++;
        persist(&pool[line * 8]);
    }
}

static void basic(void) {
    update(1, 3);
    persist(&pool[9]);
    MOVNTI(&pool[16], 7);
    SFENCE();
    SFENCE();
    volatile uint64_t local = 0;
    CLFLUSH(&local);
    library_persist(&pool[24]);
}

static void *work(void *line) {
    update((intptr_t)line, 500);
    return NULL;
}

/* The second round reuses the stacks of the first. */
static void threads(void) {
    for (int round = 0; round < 2; round++) {
        pthread_t workers[3];
        for (intptr_t i = 0; i < 3; i++)
            pthread_create(&workers[i], NULL, work, (void *)i);
        for (int i = 0; i < 3; i++)
            pthread_join(workers[i], NULL);
    }
}

static int work_alone(void *unused) {
    (void)unused;
    update(1, 2000);
    flag = 1;
    return 0;
}

/* A thread that shares its parent's thread-local storage. */
static void clones(void) {
    static char stack[1 << 16];
    update(2, 1);
    int flags = CLONE_VM | CLONE_SIGHAND | CLONE_THREAD;
    REQUIRE(clone(work_alone, stack + sizeof stack, flags, NULL) > 0);
    update(2, 1999);
    while (!flag)
        sched_yield();
}

static void floods(void) { update(0, 200000); }

static void *raise_flag(void *unused) {
    update(1, 1);
    flag = 1;
    return unused;
}

static void spin(void) {
    pthread_t other;
    pthread_create(&other, NULL, raise_flag, NULL);
    while (!flag)
        continue;
    update(2, 1);
    pthread_join(other, NULL);
}

/* The grandchild outlives the command. */
static void forks(void) {
    update(0, 10);
    if (fork() == 0) {
        update(1, 100);
        if (fork() == 0) {
            usleep(50000);
            update(2, 5);
        }
        _exit(0);
    }
    update(3, 100);
    wait(NULL);
}

static void on_timer(int number) {
    (void)number;
    update(2, 1);
    flag++;
}

static void signals(void) {
    signal(SIGALRM, on_timer);
    int rounds = 0;
    for (int i = 0; i < 40; i++) {
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 200 + i}, NULL);
        for (; flag <= i; rounds++)
            update(1, 1);
    }
    printf("%d\n", rounds + flag);
}

static sigjmp_buf recovery;

static void on_fault(int number) { siglongjmp(recovery, number); }

static void faults(void) {
    signal(SIGSEGV, on_fault);
    if (!sigsetjmp(recovery, 1)) {
        persist((void *)64);
        _exit(98);
    }
    update(0, 1);
    mprotect((void *)pool, POOL_BYTES, PROT_READ);
    if (!sigsetjmp(recovery, 1)) {
        pool[1] = 1;
        _exit(97);
    }
    mprotect((void *)pool, POOL_BYTES, PROT_READ | PROT_WRITE);
    update(0, 1);
}

static void on_own_signal(int number) {
    update(1, 1);
    siglongjmp(recovery, number);
}

/* The handlers flush and store while the signals that the observer relies on are blocked. */
static void traps(void) {
    signal(SIGSEGV, on_own_signal);
    signal(SIGTRAP, on_own_signal);
    for (volatile int i = 0; i < 6; i++)
        if (!sigsetjmp(recovery, 1))
            raise(i % 2 ? SIGSEGV : SIGTRAP);
}

static void *replace_process(void *unused) {
    usleep(20000);
    execv(arguments[0], arguments);
    return unused;
}

static void usurps(void) {
    pthread_t other;
    pthread_create(&other, NULL, replace_process, NULL);
    for (;;)
        update(0, 1);
}

static void stops(void) {
    pid_t child = fork();
    if (child == 0) {
        update(0, 100);
        raise(SIGSTOP);
        update(0, 1);
        _exit(0);
    }
    int status, stopped = 0;
    for (; waitpid(child, &status, WUNTRACED), WIFSTOPPED(status); stopped++)
        kill(child, SIGCONT);
    REQUIRE(status == 0 && stopped == 1);
}

static void dies(void) {
    update(0, 25);
    raise(atoi(arguments[0]));
}

static void hangs(void) {
    update(0, 5);
    signal(SIGINT, SIG_IGN);
    if (fork() == 0) {
        setsid();
        printf("%d %d\n", getppid(), getpid());
        fflush(stdout);
    }
    for (;;)
        pause();
}

static void remaps(void) {
    update(0, 2);
    munmap((void *)pool, POOL_BYTES);
    pool = map_pool(arguments[0]);
    update(0, 3);
    pool = mremap((void *)pool, POOL_BYTES, POOL_BYTES * 4, MREMAP_MAYMOVE);
    update(1, 1);
}

static void execs(void) {
    update(0, 1);
    execv(arguments[0], arguments);
}

static void opens(void) {
    void *library = dlopen(arguments[0], RTLD_NOW);
    REQUIRE(library);
    ((void (*)(volatile void *))dlsym(library, "library_persist"))(pool);
    dlclose(library);
}

static void generates(void) {
    void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, "\x0f\xae\x3f\xc3", 4);
    mprotect(code, 4096, PROT_READ | PROT_EXEC);
    ((void (*)(volatile void *))code)(pool);
    munmap(code, 4096);
}

static void heap(void) {
    pool = calloc(64, 64);
    update(1, 4);
}

static void operands(void) {
    static __thread char own[64];
    static char global[64];
    uint64_t below = 0x1234, carry = 0;
    /* Forces a frame pointer: the unwind tables do not know that the code below moves rsp. */
    __asm__ volatile("" : : "r"(__builtin_frame_address(0)));
    __asm__ volatile("lea -128(%%rsp), %%rsp; mov %0, -8(%%rsp); stc;"
                     "clflush 64(%2,%3,8); clflush -8(%%rsp); clflush %4; clflush %5; sfence;"
                     "adc $0, %1; mov -8(%%rsp), %0; lea 128(%%rsp), %%rsp"
                     : "+r"(below), "+r"(carry)
                     : "D"(pool), "S"(16L), "m"(global), "m"(own));
    REQUIRE(below == 0x1234 && carry == 1);
}

static void stores(void) {
    /* libc chooses the order of a long copy by where its source lies within a page. */
    static _Alignas(4096) char text[20000];
    char *bytes = (char *)pool;
    for (size_t i = 0; i < sizeof text; i++)
        text[i] = i * 7 + 1;
    for (volatile size_t size = 1; size < sizeof text; size = size * 3 + 1) {
        memcpy(bytes + 4090 + size, text, size);
        memset(bytes + 65530 + size * 2, size, size);
    }
    void *to = bytes + 200000;
    size_t count = 9000;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(5) : "memory");
    count = 700;
    __asm__ volatile("std; rep stosq; cld" : "+D"(to), "+c"(count) : "a"(6L) : "memory");
    __atomic_fetch_add(&pool[1], 3, __ATOMIC_SEQ_CST);
    __asm__ volatile("lock btsq %1, %0" : "+m"(pool[2]) : "r"(40000L * 64) : "memory");
    MOVNTI(&pool[8], 9);
    *(volatile long double *)&pool[16] = 1.5L;
    int file = open(arguments[-1], O_RDWR);
    REQUIRE(pwrite(file, "kernel", 6, 300000) == 6);
    REQUIRE(pread(file, bytes + 400000, 6, 300000) == 6);
    REQUIRE(write(1, "done\n", 5) == 5);
    msync(bytes + 4096, 100, MS_SYNC);
}

static void syncs(void) {
    REQUIRE(pwrite(open(arguments[-1], O_RDWR | O_DSYNC), "kernel", 6, 70) == 6);
    REQUIRE(link(arguments[-1], arguments[0]) == 0);
    /* Of these eight bytes, only the first and the last change. */
    __asm__ volatile("movq %1, %%xmm0; movq %2, %%xmm1; maskmovdqu %%xmm1, %%xmm0"
                     :
                     : "D"(pool), "r"(0x0100000000000001), "r"(-1L)
                     : "xmm0", "xmm1", "memory");
}

static void truncates(void) {
    pool[0] = 1;
    REQUIRE(truncate(arguments[-1], 0) == 0 && truncate(arguments[-1], POOL_BYTES) == 0);
}

static void window(void) {
    pool[0] = 1;
    CLWB(pool);
    flag = 1;
    SFENCE();
    pool[8] = 2;
    CLWB(&pool[8]);
    __atomic_fetch_add(&flag, 1, __ATOMIC_SEQ_CST);
    _exit(0);
}

#define SCENE(name)                                                                                \
    { #name, name }

int main(int count, char **words) {
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {SCENE(basic),     SCENE(threads), SCENE(spin),     SCENE(forks),  SCENE(signals),
                  SCENE(faults),    SCENE(dies),    SCENE(hangs),    SCENE(remaps), SCENE(execs),
                  SCENE(generates), SCENE(heap),    SCENE(operands), SCENE(stores), SCENE(window),
                  SCENE(truncates), SCENE(opens),   SCENE(clones),   SCENE(floods), SCENE(traps),
                  SCENE(usurps),    SCENE(stops),   SCENE(syncs)};
    REQUIRE(count >= 3);
    pool = map_pool(words[2]);
    arguments = words + 3;
    for (size_t i = 0; i < sizeof scenes / sizeof *scenes; i++)
        if (strcmp(words[1], scenes[i].name) == 0)
            return scenes[i].play(), 0;
    return 2;
}
