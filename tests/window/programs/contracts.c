/* contracts NAME: one promise of libc's, which holds with or without a window on ./log*. */
#define _GNU_SOURCE
#include <aio.h>
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define CHECK(holds) ((holds) ? (void)0 : (dprintf(2, "line %d\n", __LINE__), _exit(1)))

enum { PAGE = 4096, PAGES = 64 };
static int log_file;
static volatile char *pool;
static atomic_int calls;
static volatile sig_atomic_t may_allocate = 1;

/* A handler that has interrupted malloc would deadlock here. */
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
void *malloc(size_t size) { return CHECK(may_allocate), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return CHECK(may_allocate), __libc_calloc(count, size); }

static void append(void) { CHECK(write(log_file, "x", 1) == 1 && fsync(log_file) == 0); }

static void map_pool(void) {
    CHECK(ftruncate(log_file, PAGES * PAGE) == 0);
    pool = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, log_file, 0);
    CHECK(pool != MAP_FAILED);
}

static void append_without_allocating(int number) {
    (void)number;
    may_allocate = 0;
    append();
    append();
    may_allocate = 1;
}

static void first_sync_in_a_handler(void) {
    setlocale(LC_ALL, "C.UTF-8");
    signal(SIGUSR1, append_without_allocating);
    raise(SIGUSR1);
    append();
    log_file = creat("log2", 0666);
    raise(SIGUSR1);
}

static void append_and_count(int number) {
    (void)number;
    append();
    calls++;
}

static void handlers_interrupt_syncs(void) {
    append();
    struct sigaction action = {.sa_handler = append_and_count, .sa_flags = SA_RESTART};
    sigaction(SIGALRM, &action, NULL);
    long own = 1;
    for (int round = 0; round < 500; round++) {
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 30}, NULL);
        for (; calls == round; own++)
            append();
    }
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    CHECK(sigisemptyset(&blocked) && lseek(log_file, 0, SEEK_END) == own + calls);
}

static void add_value(int number, siginfo_t *info, void *context) {
    (void)number, (void)context;
    calls += info->si_value.sival_int;
}

static void *queue_values(void *target) {
    for (int value = 1; value <= 1000; value++, usleep(20))
        CHECK(!pthread_sigqueue(*(pthread_t *)target, SIGRTMIN, (union sigval){value}));
    return NULL;
}

static void queued_signals_keep_their_values(void) {
    pthread_t self = pthread_self(), sender;
    struct sigaction action = {.sa_sigaction = add_value, .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigaction(SIGRTMIN, &action, NULL);
    pthread_create(&sender, NULL, queue_values, &self);
    while (pthread_tryjoin_np(sender, NULL) != 0)
        append();
    append();
    CHECK(calls == 1000 * 1001 / 2);
}

static void count_call(int number) { calls += number > 0; }

static void dispositions_read_back(void) {
    struct sigaction now;
    CHECK(signal(SIGTERM, count_call) == SIG_DFL && signal(SIGTERM, SIG_DFL) == count_call);
    CHECK(signal(SIGKILL, count_call) == SIG_ERR && signal(999, count_call) == SIG_ERR);
    CHECK(sysv_signal(SIGWINCH, count_call) == SIG_DFL && !raise(SIGWINCH) && !raise(SIGWINCH));
    CHECK(calls == 1 && !sigaction(SIGWINCH, NULL, &now) && now.sa_handler == SIG_DFL);
    CHECK(sigset(SIGUSR1, SIG_HOLD) == SIG_DFL && sigset(SIGUSR1, count_call) == SIG_HOLD);
    CHECK(!siginterrupt(SIGUSR2, 1) && signal(SIGUSR2, count_call) == SIG_DFL);
    CHECK(!sigaction(SIGUSR2, NULL, &now) && !(now.sa_flags & (SA_RESTART | SA_SIGINFO)));
}

static sigjmp_buf back;
static void jump_back(int number) { siglongjmp(back, number); }

/* With a window, only the first of these syncs is real. */
static void syncs_after_a_jump(void) {
    signal(SIGUSR1, jump_back);
    if (!sigsetjmp(back, 1))
        raise(SIGUSR1);
    for (int i = 0; i < 50; i++)
        append();
}

static void *cancel_then_call(void *which) {
    pthread_cancel(pthread_self());
    switch ((long)which) {
    case 0:
        return (void *)write(log_file, "x", 1);
    case 1:
        return (void *)pwritev(log_file, &(struct iovec){"x", 1}, 1, 0);
    case 2:
        return (void *)(long)fsync(log_file);
    case 3:
        return (void *)(long)fdatasync(log_file);
    case 4:
        return (void *)(long)msync((void *)pool, PAGE, MS_SYNC);
    }
    map_pool();
    pool[0] = 1;
    return NULL;
}

static void cancellation_points(void) {
    map_pool();
    for (long which = 0; which <= 5; which++) {
        pthread_t thread;
        void *result;
        append();
        append();
        pthread_create(&thread, NULL, cancel_then_call, (void *)which);
        CHECK(!pthread_join(thread, &result) && result == (which < 5 ? PTHREAD_CANCELED : NULL));
    }
}

static sem_t stored;

static void store_and_post(union sigval value) {
    pool[value.sival_int * PAGE] = 1;
    sem_post(&stored);
}

static void store_from_a_timers_thread(void) {
    map_pool();
    sem_init(&stored, 0, 0);
    for (int page = 1; page <= 2; page++) {
        timer_t timer;
        struct sigevent event = {.sigev_notify = SIGEV_THREAD,
                                 .sigev_notify_function = store_and_post,
                                 .sigev_value.sival_int = 9 * page};
        CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1}, NULL);
        CHECK(sem_wait(&stored) == 0 && pool[9 * page * PAGE] == 1);
    }
}

static void store_when_a_read_completes(void) {
    char byte;
    map_pool();
    sem_init(&stored, 0, 0);
    struct aiocb request = {.aio_fildes = log_file, .aio_buf = &byte, .aio_nbytes = 1};
    request.aio_sigevent =
        (struct sigevent){.sigev_notify = SIGEV_THREAD, .sigev_notify_function = store_and_post};
    CHECK(aio_read(&request) == 0 && sem_wait(&stored) == 0 && pool[0] == 1);
}

static void *append_until_called(void *unused) {
    while (!calls)
        append();
    append();
    return unused;
}

static void *give_notice(void *unused) {
    usleep(20000);
    kill(getpid(), SIGPWR);
    return append_until_called(unused);
}

/* The signal mostly finds the main thread inside a wrapper. */
static void writers_outlive_a_handled_notice(void) {
    pthread_t other;
    signal(SIGPWR, count_call);
    append();
    pthread_create(&other, NULL, give_notice, NULL);
    append_until_called(NULL);
    CHECK(pthread_join(other, NULL) == 0 && calls == 1);
}

static void store_on_signal(int number) { pool[0] = number; }

static void store_in_sigsuspend(void) {
    sigset_t others;
    map_pool();
    signal(SIGUSR1, store_on_signal);
    sighold(SIGUSR1);
    raise(SIGUSR1);
    sigfillset(&others);
    sigdelset(&others, SIGUSR1);
    CHECK(sigsuspend(&others) == -1 && errno == EINTR && pool[0] == SIGUSR1);
}

#define CASE(name)                                                                                 \
    if (strcmp(words[count - 1], #name) == 0)                                                      \
    return name(), 0

int main(int count, char **words) {
    log_file = open("log", O_RDWR | O_CREAT | O_APPEND, 0666);
    CASE(first_sync_in_a_handler);
    CASE(handlers_interrupt_syncs);
    CASE(queued_signals_keep_their_values);
    CASE(dispositions_read_back);
    CASE(syncs_after_a_jump);
    CASE(cancellation_points);
    CASE(store_from_a_timers_thread);
    CASE(store_when_a_read_completes);
    CASE(writers_outlive_a_handled_notice);
    CASE(store_in_sigsuspend);
    return 2;
}
