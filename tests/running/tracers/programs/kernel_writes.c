/* Has the kernel write to a pool, in a new place for each call. */
#define _GNU_SOURCE
#include <linux/sched.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/un.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "pm.h"

static volatile uint64_t *pool;

static void *place(void) {
    static size_t used;
    return (char *)pool + (used += 16384) - 4;
}

/* With a second thread, and one that stores to the pool while the first waits in the kernel. */
static void *store_then_wake(void *pipe_end) {
    usleep(20000);
    pool[0] = 1, pool[2049] = 2;
    REQUIRE(write(*(int *)pipe_end, "woken", 5) == 5);
    pause();
    return NULL;
}

static void sockets(void) {
    int *pair = place();
    REQUIRE(!socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    for (int i = 0; i < 4; i++)
        REQUIRE(send(pair[0], "datagram", 8, 0) == 8);
    struct pollfd *many = place();
    for (int i = 0; i < 200; i++)
        many[i] = (struct pollfd){i < 199 ? -1 : pair[1], POLLIN, 0};
    REQUIRE(poll(many, 200, -1) == 1 && many[199].revents == POLLIN);
    fd_set *set = place();
    FD_SET(pair[0], set), FD_SET(pair[1], set);
    REQUIRE(select(64, set, NULL, NULL, NULL) == 1 && !FD_ISSET(pair[0], set));
    int poller = epoll_create1(0);
    REQUIRE(!epoll_ctl(poller, EPOLL_CTL_ADD, pair[1], &(struct epoll_event){EPOLLIN, {.fd = 7}}));
    REQUIRE(epoll_wait(poller, place(), 9, -1) == 1 && !ioctl(pair[1], FIONREAD, place()));
    REQUIRE(recv(pair[1], place(), 4, MSG_TRUNC) == 8);
    char first[2];
    struct iovec parts[] = {{first, 2}, {place(), 9}}, other = {place(), 9};
    struct msghdr *message = place();
    *message = (struct msghdr){.msg_iov = parts, .msg_iovlen = 2, .msg_flags = 9};
    REQUIRE(recvmsg(pair[1], message, 0) == 8);
    struct mmsghdr *two = place();
    two[0].msg_hdr = two[1].msg_hdr = (struct msghdr){.msg_iov = &other, .msg_iovlen = 1};
    REQUIRE(recvmmsg(pair[1], two, 2, 0, NULL) == 2 && sendmmsg(pair[0], two, 1, 0) == 1);
    socklen_t *length = place();
    *length = 100;
    REQUIRE(!getsockname(pair[0], place(), length));
    REQUIRE(!getsockopt(pair[0], SOL_SOCKET, SO_SNDBUF, place(), &(socklen_t){4}));
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    pool = map_pool(argv[2]);
    int ends[2], *status = place();
    pthread_t thread;
    REQUIRE(!pipe(ends) && !pthread_create(&thread, NULL, store_then_wake, &ends[1]));
    REQUIRE(read(ends[0], (char *)status + 100, 9) == 5);
    struct clone_args child = {CLONE_PIDFD | CLONE_PARENT_SETTID, .pidfd = (uint64_t)place(),
                               .parent_tid = (uint64_t)place(), .exit_signal = SIGCHLD};
    long pid = syscall(SYS_clone3, &child, sizeof child); /* containers may forbid it */
    if (!pid || (pid < 0 && !fork()) || !fork())
        _exit(7);
    REQUIRE(wait4(-1, status, 0, place()) > 0 && *status == 7 << 8);
    REQUIRE(!waitid(P_ALL, 0, place(), WEXITED));
    REQUIRE(!stat("/", place()) && !statx(AT_FDCWD, "/", 0, STATX_ALL, place()));
    REQUIRE(!uname(place()) && !sysinfo(place()) && !getrusage(RUSAGE_SELF, place()));
    REQUIRE(getcwd(place(), 4000) && getrandom(place(), 9, 0) == 9);
    REQUIRE(readlinkat(AT_FDCWD, "/proc/self/exe", place(), 4000) > 0);
    REQUIRE(syscall(SYS_getdents64, open("/", O_RDONLY), place(), 8000) > 0);
    REQUIRE(!syscall(SYS_clock_gettime, CLOCK_REALTIME, place()) && !prctl(PR_GET_NAME, place()));
    REQUIRE(!getrlimit(RLIMIT_NOFILE, place()) && !sigaltstack(NULL, place()));
    REQUIRE(!mincore((void *)pool, POOL_BYTES, place()) && !sched_getaffinity(0, 128, place()));
    struct flock *lock = place();
    REQUIRE(!fcntl(open("/", O_RDONLY), F_GETLK, lock) && lock->l_type == F_UNLCK);
    sockets();
    pool[1] = 3;
}
