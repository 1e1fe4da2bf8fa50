/* calls CASE: makes the system calls of one case in the working folder, and prints what it saw. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/fs.h>
#include <linux/openat2.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#define SAY(call) printf("%s: %s\n", #call, (long)(call) < 0 ? strerror(errno) : "ok")

static char **arguments;

static const char *link_to(int file) {
    static char path[32];
    sprintf(path, "/proc/self/fd/%d", file);
    return path;
}

static void rare_calls(void) {
    struct stat status;
    int source = open("d/b", O_RDONLY), file = open("a", O_RDONLY);
    SAY(fsetxattr(file, "user.a", "b", 1, 0) + fchmod(file, 0600) + futimens(file, NULL));
    ioctl(open("d/b", O_RDONLY), FS_IOC_SETVERSION, &(long){77});
    ioctl(open("d", O_RDONLY), FS_IOC_SETVERSION, &(long){77});
    SAY(write(syscall(SYS_openat2, AT_FDCWD, "a", &(struct open_how){.flags = O_WRONLY},
                      sizeof(struct open_how)),
              "X", 1));
    SAY(write(open(link_to(open("e/b", O_PATH)), O_WRONLY), "X", 1));
    SAY(linkat(AT_FDCWD, link_to(open("d", O_TMPFILE | O_WRONLY, 0644)), AT_FDCWD, "new",
               AT_SYMLINK_FOLLOW));
    SAY(fstatat(AT_FDCWD, "new", &status, AT_EMPTY_PATH));
    SAY(sendfile(open("a", O_WRONLY), source, NULL, 2));
}

static void link_in_place_of_folder(void) {
    char target[4096], text[16] = "";
    int folder = open("d/inner", O_RDONLY | O_DIRECTORY);
    SAY(rename("d", "old") + symlink(realpath("e", target), "d"));
    SAY(write(openat(folder, "state", O_WRONLY | O_CREAT | O_TRUNC, 0644), "retired", 7));
    SAY(read(open("old/inner/state", O_RDONLY), text, 15));
    puts(text);
}

static void core_file(void) {
    struct rlimit core;
    getrlimit(RLIMIT_CORE, &core);
    SAY(setrlimit(RLIMIT_CORE, &(struct rlimit){core.rlim_max, core.rlim_max}));
    if (!fork())
        abort();
    int status;
    wait(&status);
    printf("signal %d\n", WTERMSIG(status));
}

static void exchange_datagrams(const char *folder) {
    struct sockaddr_un names[2] = {{AF_UNIX, ""}, {AF_UNIX, ""}}, seen;
    socklen_t size = sizeof seen;
    int ends[2], count = 0;
    char text[8] = "";
    for (int i = 0; i < 2; i++) {
        snprintf(names[i].sun_path, sizeof names[i].sun_path, "%.100s/s%d", folder, i);
        SAY(bind(ends[i] = socket(AF_UNIX, SOCK_DGRAM, 0), (void *)&names[i], sizeof *names));
    }
    getsockname(ends[0], (void *)&seen, &size);
    printf("same name: %d\n", !strcmp(seen.sun_path, names[0].sun_path));
    SAY(sendto(ends[1], "ask", 3, 0, (void *)&names[0], sizeof *names));
    size = sizeof seen;
    SAY(recvfrom(ends[0], text, 7, MSG_DONTWAIT, (void *)&seen, &size));
    struct iovec parts[] = {{"re:", 3}, {text, 3}};
    struct mmsghdr reply = {
        {.msg_name = &seen, .msg_namelen = size, .msg_iov = parts, .msg_iovlen = 2}, 0};
    SAY(sendmmsg(ends[0], &reply, 1, 0));
    SAY(recv(ends[1], text, 7, MSG_DONTWAIT));
    printf("%s, %u bytes\n", text, reply.msg_len);
    /* More than the queue holds, so the sender waits for a reader that needs answers too. */
    if (!fork()) {
        for (int i = 0; i < 600; i++)
            sendmsg(ends[0], &reply.msg_hdr, 0);
        _exit(0);
    }
    for (usleep(100000); count < 600 && !access("a", F_OK) && recv(ends[1], text, 7, 0) == 6;)
        count++;
    printf("%d datagrams\n", count);
}

static void datagrams(void) {
    exchange_datagrams("d");
    exchange_datagrams(realpath("e", NULL));
}

static void tick(int number) { (void)number; }

static void fast_timer(void) {
    struct stat status;
    struct msghdr empty = {0};
    int failures = 0, ends[2], pair[2];
    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    for (int i = 0; i < 3000; i++)
        failures += stat("a", &status) || close(open("a", O_RDONLY)) ||
                    sendmsg(pair[0], &empty, 0) || recv(pair[1], NULL, 0, 0);
    printf("%d failures\n", failures);
    SAY(pipe(ends) + read(ends[0], &status, 1));
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

/* The handler makes the supervisor trace it, which must not show. */
static void debugger(void) {
    int status;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = tick}, NULL);
    pid_t child = fork();
    if (!child)
        _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) ? 1 : 7);
    printf("%d\n", wait(&status) == child && WEXITSTATUS(status) == 7);
    for (child = fork(); !child;)
        pause();
    kill(child, SIGSTOP);
    printf("%d\n", waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    kill(child, SIGCONT);
    SAY(ptrace(PTRACE_SEIZE, child, 0, 0));
    kill(child, SIGKILL);
}

static void file_system(void) {
    struct stat file, memory;
    struct statfs kind;
    int pool = open("a", O_RDWR);
    SAY(fstat(pool, &file) + stat("/dev/shm", &memory) + fstatfs(pool, &kind));
    printf("in memory: %d, kind %lx\n", file.st_dev == memory.st_dev, kind.f_type);
}

static void file_system_ioctl(void) {
    char label[FSLABEL_MAX];
    SAY(ioctl(open("a", O_RDONLY), FS_IOC_GETFSLABEL, label));
}

static void unknown_calls(void) {
    SAY(syscall(SYS_io_setup, 1, &(long){0}));
    SAY(syscall(999));
}

static void fill(void) {
    int pool = open("pool", O_RDWR | O_CREAT, 0644);
    SAY(ftruncate(pool, 8 << 20));
    memset(mmap(NULL, 8 << 20, PROT_WRITE, MAP_SHARED, pool, 0), 1, 8 << 20);
}

static void allocate(void) { SAY(fallocate(open("pool", O_RDWR | O_CREAT, 0644), 0, 0, 8 << 20)); }

static void slow_server(void) {
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    sleep(atoi(arguments[0]));
    SAY(bind(listener, (void *)&(struct sockaddr_un){AF_UNIX, "socket"},
             sizeof(struct sockaddr_un)));
    listen(listener, 1);
    pause();
}

/* Runs the rest of the command line as on a kernel that lacks it. */
static void no_landlock(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, 444, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter});
    execv(arguments[0], arguments);
}

int main(int argc, char **argv) {
    arguments = argv + 2;
    setvbuf(stdout, NULL, _IONBF, 0);
#define CASE(name)                                                                                 \
    if (argc > 1 && !strcmp(argv[1], #name))                                                       \
    return name(), 0
    CASE(rare_calls);
    CASE(link_in_place_of_folder);
    CASE(core_file);
    CASE(datagrams);
    CASE(fast_timer);
    CASE(debugger);
    CASE(file_system);
    CASE(file_system_ioctl);
    CASE(unknown_calls);
    CASE(fill);
    CASE(allocate);
    CASE(slow_server);
    CASE(no_landlock);
    return 2;
}
