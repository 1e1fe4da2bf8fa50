/* Starts the command under the filter, answers it, and ends as it did. */
#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "view.h"

struct view view;

void *resize(void *block, size_t size) {
    if (!(block = realloc(block, size)))
        refuse("the private view ran out of memory");
    return block;
}

pid_t parent_of(pid_t pid) {
    char text[512];
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    int file = open(text, O_RDONLY);
    if (file < 0)
        return 0;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    text[size > 0 ? size : 0] = 0;
    const char *after_name = strrchr(text, ')');
    return after_name ? atoi(after_name + 4) : 0;
}

void each_child(pid_t parent, void (*visit)(pid_t child)) {
    DIR *processes = opendir("/proc");
    if (!processes)
        return;
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = atoi(entry->d_name);
        if (pid > 0 && parent_of(pid) == parent)
            visit(pid);
    }
    closedir(processes);
}

static void kill_child(pid_t child) { kill(child, SIGKILL); }

/* Orphans become children, so killing children until none is left kills all. */
static void kill_descendants(void) {
    for (pid_t reaped; (reaped = waitpid(-1, NULL, __WALL | WNOHANG)) >= 0;)
        if (!reaped) {
            each_child(getpid(), kill_child);
            usleep(500);
        }
}

static _Noreturn void stop(const char *kind, const char *text) {
    act_as_caller(false);
    /* bento made the file with room in it, since a full disk is one reason to stop. */
    dprintf(openat(view.folder, "stopped", O_WRONLY), "%s %s%c", kind, text, 0);
    kill_descendants();
    _exit(2);
}

void refuse(const char *format, ...) {
    char text[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    stop("refused", text);
}

void abandon_pin(const char *name) { stop("pin", name); }

/* Sends `file`, or receives one if it is negative. */
static int pass_descriptor(int channel, int file) {
    char byte = 0;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof file)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (file >= 0) {
        *header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &file, sizeof file);
        return sendmsg(channel, &message, 0);
    }
    if (recvmsg(channel, &message, 0) == 1 && message.msg_controllen)
        memcpy(&file, CMSG_DATA(header), sizeof file);
    return file;
}

static _Noreturn void become_command(char **words, int channel, const sigset_t *signals) {
    /* Opened first, since the filter would send the report to a private copy. */
    int report = openat(view.folder, "stopped", O_WRONLY | O_CLOEXEC);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, signals, NULL);
    /* The kernel would write a core file into the user's folder. */
    struct rlimit core;
    getrlimit(RLIMIT_CORE, &core);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, core.rlim_max});
    int listener = install_filter();
    if (listener < 0) {
        dprintf(report,
                "refused cannot keep the command's writes private (%s): that takes Linux 5.14, "
                "and no other seccomp supervisor around bento%c",
                strerror(errno), 0);
        _exit(2);
    }
    pass_descriptor(channel, listener);
    close(listener);
    /* The environment comes as arguments, so that LD_PRELOAD and its like spare this program. */
    char **environment = words + 1, **end = environment + atoi(words[0]), *program = *end;
    *end = NULL;
    execve(program, end + 1, environment);
    dprintf(report, "refused cannot run %s: %s%c", end[1],
            errno == ENOENT ? "its interpreter is missing" : strerror(errno), 0);
    _exit(127);
}

static _Noreturn void end_as(int status) {
    kill_descendants();
    if (WIFSIGNALED(status)) {
        sigset_t fatal;
        sigemptyset(&fatal);
        prctl(PR_SET_DUMPABLE, 0);
        signal(WTERMSIG(status), SIG_DFL);
        raise(WTERMSIG(status));
        sigaddset(&fatal, WTERMSIG(status));
        sigprocmask(SIG_UNBLOCK, &fatal, NULL);
    }
    _exit(WEXITSTATUS(status));
}

static _Noreturn void supervise(pid_t command, bool waits_for_all, const sigset_t *signals) {
    struct pollfd sources[] = {{view.listener, POLLIN, 0}, {signalfd(-1, signals, 0), POLLIN, 0}};
    for (int command_status = 0;;) {
        if (poll(sources, COUNT(sources), -1) < 0)
            continue;
        if (sources[0].revents & POLLIN)
            answer_one_call();
        else if (sources[0].revents)
            sources[0].fd = -1;
        struct signalfd_siginfo signal;
        if (!sources[1].revents || read(sources[1].fd, &signal, sizeof signal) < 0)
            continue;
        if (signal.ssi_signo == SIGTERM)
            end_as(SIGKILL);
        int status;
        pid_t ended;
        while ((ended = waitpid(-1, &status, __WALL | WNOHANG)) > 0) {
            if (ended == command)
                command_status = status;
            if (ended == command && !waits_for_all)
                end_as(status);
        }
        if (ended < 0)
            end_as(command_status);
    }
}

static void open_view(const char *folder) {
    const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    view.folder = open(folder, flags);
    view.files = openat(view.folder, "files", flags);
    view.hidden = openat(view.folder, "hidden", flags);
    view.links = openat(view.folder, "links", flags);
    if (view.files < 0 || view.hidden < 0 || view.links < 0) {
        perror(folder);
        exit(2);
    }
    snprintf(view.files_path, sizeof view.files_path, "%s/files", folder);
}

/* The command holds its own copies, and a pipe must end when the command closes it. */
static void close_inherited(void) {
    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *entry; descriptors && (entry = readdir(descriptors));) {
        int descriptor = atoi(entry->d_name);
        if (descriptor > 2 && !(fcntl(descriptor, F_GETFD) & FD_CLOEXEC))
            close(descriptor);
    }
    if (descriptors)
        closedir(descriptors);
    int nothing = open("/dev/null", O_RDWR);
    dup2(nothing, 0);
    dup2(nothing, 1);
}

/* bento-view FOLDER OPTIONS -- COUNT VARIABLES PROGRAM ARGUMENTS */
int main(int argc, char **argv) {
    if (argc < 6) {
        fputs("This program is a part of bento, which starts it.\n", stderr);
        return 2;
    }
    open_view(argv[1]);
    bool waits_for_all = false, is_tracer = false;
    mode_t mask = umask(0);
    optind = 2;
    for (int option; (option = getopt(argc, argv, "+atw:d:p:r:m:")) != -1;) {
        waits_for_all |= option == 'a';
        is_tracer |= option == 't';
        if (option == 'd')
            reopen_privately(atoi(optarg));
        else if (option == 'w')
            view.writable[0] = optarg;
        else if (option == 'p')
            view.pins = atoi(optarg);
        else if (option == 'r')
            view.real_time = atoll(optarg);
        else if (option == 'm')
            view.monotonic_time = atoll(optarg);
    }
    /* The terminal signals the command and bento too, which decide what follows. */
    sigset_t signals, before;
    sigemptyset(&signals);
    const int numbers[] = {SIGCHLD, SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGPIPE, SIGXFSZ};
    for (size_t i = 0; i < COUNT(numbers); i++)
        sigaddset(&signals, numbers[i]);
    sigprocmask(SIG_BLOCK, &signals, &before);
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    int channel[2];
    pid_t command = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel) ? -1 : fork();
    if (command < 0)
        refuse("cannot start a process: %s", strerror(errno));
    if (command == 0) {
        umask(mask);
        become_command(argv + optind, channel[1], &before);
    }
    view.tracer = is_tracer ? command : 0;
    close(channel[1]);
    close_inherited();
    view.listener = pass_descriptor(channel[0], -1);
    supervise(command, waits_for_all, &signals);
}
