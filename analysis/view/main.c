/* Starts the command under the filter, answers it, and ends as it did. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "view.h"

struct view view = {.listener = -1};

static struct {
    int report, bento, requests; /* a pipe for why the command was stopped, a pidfd, a socket */
    bool waits_for_all, is_tracer;
    int stop_signal;
    rlim_t descriptor_limit;
} options;

void *resize(void *block, size_t size) {
    if (!(block = realloc(block, size)))
        refuse("the private view ran out of memory");
    return block;
}

void start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 17);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    if ((errno = pthread_create(&thread, &attributes, run, argument)))
        refuse("the private view cannot start a thread: %s", strerror(errno));
}

static _Noreturn void stop(const char *kind, const char *text) {
    act_as_caller(false);
    dprintf(options.report, "%s %s%c", kind, text, 0);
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
        return syscall(SYS_sendmsg, channel, &message, 0, UNFILTERED);
    }
    if (recvmsg(channel, &message, 0) == 1 && message.msg_controllen)
        memcpy(&file, CMSG_DATA(header), sizeof file);
    return file;
}

static void set_soft_limit(int resource, rlim_t wanted) {
    struct rlimit limit;
    getrlimit(resource, &limit);
    limit.rlim_cur = wanted < limit.rlim_max ? wanted : limit.rlim_max;
    setrlimit(resource, &limit);
}

static void enter_view(int channel) {
    /* With no Landlock, the kernel would write a core file into the user's folder. */
    set_soft_limit(RLIMIT_CORE, 0);
    int listener = install_filter();
    if (listener < 0)
        refuse("cannot keep the command's writes private (%s): that takes Linux 5.14, "
               "and no other seccomp supervisor around bento",
               strerror(errno));
    pass_descriptor(channel, listener);
    close(listener);
}

static _Noreturn void become_command(char **words, const sigset_t *signals) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    set_soft_limit(RLIMIT_NOFILE, options.descriptor_limit);
    /* A script's `&` and nohup make bento ignore signals, and a server would inherit that. */
    if (options.stop_signal)
        signal(options.stop_signal, SIG_DFL);
    sigprocmask(SIG_SETMASK, signals, NULL);
    /* Each name comes with a prefix, so that LD_PRELOAD and its like spare this program. */
    for (char **variable = environ; *variable; variable++)
        ++*variable;
    if (options.requests)
        repeat(options.requests, words[0], words + 1, environ);
    else
        execve(words[0], words + 1, environ);
    refuse("cannot run %s: %s", words[1],
           errno == ENOENT ? "its interpreter is missing" : strerror(errno));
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

static void reap(pid_t command) {
    static int command_status;
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, __WALL | WNOHANG)) > 0) {
        resume_tracee(pid, status);
        if (pid != command || WIFSTOPPED(status))
            continue;
        command_status = status;
        view.tracer = 0;
        if (!options.waits_for_all)
            end_as(status);
    }
    if (pid < 0)
        end_as(command_status);
}

static _Noreturn void supervise(pid_t command, const sigset_t *signals) {
    /* From Linux 6.6 on, this hands the core from caller to supervisor and back. */
    ioctl(view.listener, _IOW('!', 4, uint64_t), 1L);
    struct pollfd sources[] = {{view.listener, POLLIN, 0},
                               {signalfd(-1, signals, 0), POLLIN, 0},
                               {options.bento, POLLIN, 0}};
    for (;;) {
        if (poll(sources, COUNT(sources), -1) < 0)
            continue;
        if (sources[2].revents)
            end_as(SIGKILL);
        if (sources[0].revents & POLLIN)
            answer_one_call();
        else if (sources[0].revents)
            sources[0].fd = -1;
        struct signalfd_siginfo signal;
        if (!sources[1].revents || read(sources[1].fd, &signal, sizeof signal) < 0)
            continue;
        /* A tracer then still ends its trace. */
        if (signal.ssi_signo == SIGTERM && (!view.tracer || kill(view.tracer, SIGTERM)))
            end_as(SIGKILL);
        reap(command);
    }
}

static int open_part(int folder, const char *name) {
    int part = openat(folder, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (part < 0)
        refuse("cannot open %s of the private view: %s", name, strerror(errno));
    return part;
}

static void add_store(const char *mount, const char *path) {
    int folder = open_part(AT_FDCWD, path);
    char *files_path = resize(NULL, strlen(path) + sizeof "/files");
    sprintf(files_path, "%s/files", path);
    view.stores[view.store_count++] = (struct store){mount, folder, open_part(folder, "files"),
                                                     open_part(folder, "links"), files_path};
    if (view.store_count == 1)
        view.hidden = open_part(view.folder = folder, "hidden");
}

static int own_descriptor(const char *number) {
    fcntl(atoi(number), F_SETFD, FD_CLOEXEC);
    return atoi(number);
}

/* bento/running/launch/process.py gives them, in this order. */
static void read_options(int argc, char **argv) {
    view.stores = resize(NULL, argc * sizeof *view.stores);
    view.writable = resize(NULL, argc * sizeof *view.writable);
    for (int option; (option = getopt(argc, argv, "+e:b:n:ta:l:s:jw:u:d:p:r:m:")) != -1;) {
        if (option == 'e')
            options.report = own_descriptor(optarg);
        else if (option == 'b')
            options.bento = own_descriptor(optarg);
        else if (option == 'n')
            options.descriptor_limit = strtoull(optarg, NULL, 10);
        else if (option == 't')
            options.is_tracer = true;
        else if (option == 'a')
            options.waits_for_all = (options.stop_signal = atoi(optarg));
        else if (option == 'l')
            options.requests = own_descriptor(optarg);
        else if (option == 's')
            add_store(argv[optind++], optarg);
        else if (option == 'j')
            view.write_log =
                openat(view.folder, "writes", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
        else if (option == 'w')
            view.writable[view.writable_count++] = optarg;
        else if (option == 'u')
            view.unhandled = optarg;
        else if (option == 'd')
            reopen_privately(atoi(optarg));
        else if (option == 'p')
            view.pins = atoi(optarg);
        else if (option == 'r')
            view.real_time = atoll(optarg);
        else if (option == 'm')
            view.monotonic_time = atoll(optarg);
    }
}

/* The command holds its own copies, and a pipe must end when the command closes it. */
static void close_if_inherited(int descriptor, void *unused) {
    (void)unused;
    if (descriptor > 2 && !(fcntl(descriptor, F_GETFD) & FD_CLOEXEC))
        close(descriptor);
}

/* bento-view OPTIONS -- PROGRAM ARGUMENTS */
int main(int argc, char **argv) {
    if (argc < 6) {
        fputs("This program is a part of bento, which starts it.\n", stderr);
        return 2;
    }
    /* The terminal signals the command and bento too, which decide what follows. */
    sigset_t signals, before;
    sigfillset(&signals);
    sigdelset(&signals, SIGTSTP);
    sigprocmask(SIG_BLOCK, &signals, &before);
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    mode_t mask = umask(0);
    read_options(argc, argv);
    /* Only a traced command gets the terminal's signals, and can send one to bento's group. */
    if (!options.is_tracer)
        setpgid(0, 0);
    if (view.store_count) {
        prepare_filter();
        serve_streams();
        /* Before the fork: Landlock lets no process look into one that is less confined. */
        confine();
    }
    int channel[2];
    pid_t command = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel) ? -1 : fork();
    if (command < 0)
        refuse("cannot start a process: %s", strerror(errno));
    if (command == 0) {
        umask(mask);
        if (view.store_count)
            enter_view(channel[1]);
        become_command(argv + optind, &before);
    }
    view.tracer = options.is_tracer ? command : 0;
    view.repeater = options.requests ? command : 0;
    close(channel[1]);
    each_number("/proc/self/fd", close_if_inherited, NULL);
    int nothing = open("/dev/null", O_RDWR);
    dup2(nothing, 0);
    dup2(nothing, 1);
    if (view.store_count)
        view.listener = pass_descriptor(channel[0], -1);
    supervise(command, &signals);
}
