/* usage: counter WAY POOL [N]. It adds one to a pool's first word, in some unusual way. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <immintrin.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const char *way;
static int is(const char *name) { return strcmp(way, name) == 0; }

static long *map(const char *path, off_t offset) {
    int file = open(path, O_RDWR);
    if (file < 0 || (is("locking") && flock(file, LOCK_EX | LOCK_NB) != 0))
        perror(path), exit(3);
    void *start = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    if (is("sync"))
        printf("%d\n",
               mmap(NULL, 4096, PROT_WRITE, MAP_SHARED_VALIDATE | MAP_SYNC, file, 0) == MAP_FAILED);
    close(file);
    return start;
}

__attribute__((noinline)) static void add(volatile long *word, long amount) {
    *word += amount;
    _mm_clflush((void *)word);
    _mm_mfence();
}

static void *pass_through(void *mutex) {
    pthread_mutex_lock(mutex);
    pthread_mutex_unlock(mutex);
    return NULL;
}

static void use_mutex(pthread_mutex_t *mutex) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    if (is("robust"))
        pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    else
        pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT);
    pthread_mutex_init(mutex, &kind);
    if (is("robust") && fork() == 0)
        _exit(pthread_mutex_lock(mutex));
    wait(NULL);
    printf("%d\n", pthread_mutex_lock(mutex));
    if (is("robust"))
        pthread_mutex_consistent(mutex);
    pthread_t other;
    pthread_create(&other, NULL, pass_through, mutex);
    usleep(20000);
    pthread_mutex_unlock(mutex);
    pthread_join(other, NULL);
}

static void receive(char *buffer) {
    int ends[2];
    char head[2];
    struct iovec parts[] = {{head, sizeof head}, {buffer, 64}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    if (socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) ||
        write(ends[1], "first", 6) + write(ends[1], "second", 7) != 13)
        exit(4);
    long size = is("dgram")   ? recv(ends[0], buffer, 64, 0)
                : is("readv") ? readv(ends[0], parts, 2)
                              : recvmsg(ends[0], &message, 0);
    printf("%ld %s\n", size, buffer);
}

int main(int count, char **words) {
    way = words[1];
    int repeats = count > 3 ? atoi(words[3]) : 1;
    if (is("nobody") && (setgid(65534) || setuid(65534)))
        return 2;
    if (is("undumpable"))
        prctl(PR_SET_DUMPABLE, 0);
    if (is("ring")) {
        int ring = syscall(SYS_io_uring_setup, 4, &(struct io_uring_params){0});
        if (mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, 0) == MAP_FAILED)
            return 5;
    }
    for (int number = 0; number < repeats; number++) {
        char name[4096];
        snprintf(name, sizeof name, is("files") ? "%s/%d" : "%s", words[2], number);
        long *pool = map(name, is("maps") ? 4096L * number : 0), noise = 0;
        if (is("dgram") || is("readv") || is("recvmsg"))
            receive((char *)(pool + 8));
        if (is("robust") || is("inheriting"))
            use_mutex((pthread_mutex_t *)(pool + 8));
        if (is("noisy") && getrandom(&noise, sizeof noise, 0) > 0)
            add(pool + 8, noise ^ time(NULL) ^ getpid() ^ *(long *)getauxval(AT_RANDOM));
        add(pool, 1);
        if (is("waiting") && (puts("up"), fflush(stdout), close(creat("up", 0666)), 1))
            pause();
    }
    return 0;
}
