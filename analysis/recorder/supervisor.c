#include "supervisor.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "exec.h"

volatile sig_atomic_t stop_requested;
struct settings settings = {.marks = -1};
static int channel, children = -1;

static void request_stop(int number) {
    (void)number;
    stop_requested = 1;
    /* Interrupts a wait that began just after the flag was last read. */
    alarm(1);
}

static void do_nothing(int number) { (void)number; }

void catch_signal(int number, void (*handler)(int)) {
    sigaction(number, &(struct sigaction){.sa_handler = handler}, NULL);
}

void supervisor_start(int argc, char **argv) {
    if (argc != 2) {
        fputs("This program is a part of `bento trace`, which starts it.\n", stderr);
        exit(2);
    }
    channel = atoi(argv[1]);
    fcntl(channel, F_SETFD, FD_CLOEXEC);
    catch_signal(SIGTERM, request_stop);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    /* Now, since nothing can be opened once a private view's supervisor has been killed. */
    children = open("/proc/thread-self/children", O_RDONLY | O_CLOEXEC);
    struct answer given = ask(ASK_SETTINGS, NULL, 0);
    memcpy(&settings, given.words, given.count * sizeof *given.words);
}

/* The fields of /proc/PID/stat from the state on, or NULL. Valid until the next call. */
static const char *status_of(pid_t pid) {
    static char text[512];
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    int file = open(text, O_RDONLY);
    if (file < 0)
        return NULL;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    text[size > 0 ? size : 0] = 0;
    const char *after_name = strrchr(text, ')');
    return after_name ? after_name + 2 : NULL;
}

static pid_t parent_of(pid_t pid) {
    const char *status = status_of(pid);
    return status ? atoi(status + 2) : 0;
}

char state_of(pid_t tid) {
    const char *status = status_of(tid);
    return status ? *status : 0;
}

bool is_running(pid_t tid) {
    char state = state_of(tid);
    return state && state != 'Z' && state != 'X';
}

static void kill_children(void) {
    char list[4096], *end;
    ssize_t size = pread(children, list, sizeof list - 1, 0);
    list[size > 0 ? size : 0] = 0;
    for (char *next = list; (end = strchr(next, ' ')); next = end + 1)
        kill(atoi(next), SIGKILL);
    /* Not every kernel has that list. */
    DIR *processes = size < 0 ? opendir("/proc") : NULL;
    for (struct dirent *entry; processes && (entry = readdir(processes));) {
        pid_t pid = atoi(entry->d_name);
        if (pid > 0 && parent_of(pid) == getpid())
            kill(pid, SIGKILL);
    }
    if (processes)
        closedir(processes);
}

/* Orphans become this process's children, so killing children until none is left kills all. */
void kill_descendants(void) {
    for (;; usleep(1000)) {
        pid_t reaped;
        kill_children();
        while ((reaped = waitpid(-1, NULL, __WALL | WNOHANG)) > 0)
            continue;
        if (reaped < 0)
            return;
    }
}

static _Noreturn void abandon(void) {
    kill_descendants();
    _exit(2);
}

void fail(enum failure failure, int error) {
    tell(TELL_FAILURE, WORDS(failure, error));
    abandon();
}

void *allocate(size_t size) {
    void *block = calloc(1, size ? size : 1);
    if (!block)
        fail(FAILED_SYSTEM, ENOMEM);
    return block;
}

static void transfer(char *bytes, size_t size, bool sending) {
    while (size) {
        ssize_t done =
            sending ? send(channel, bytes, size, MSG_NOSIGNAL) : read(channel, bytes, size);
        if (done < 0 && errno == EINTR)
            continue;
        if (done <= 0)
            abandon();
        bytes += done;
        size -= done;
    }
}

void tell_part(const void *part, size_t size) { transfer((char *)part, size, true); }

void tell_header(enum request request, size_t size) { tell_part(WORDS(request, size)); }

void tell(enum request request, const void *body, size_t size) {
    tell_header(request, size);
    tell_part(body, size);
}

struct answer ask(enum request request, const void *body, size_t size) {
    static uint64_t *words;
    uint64_t count;
    tell(request, body, size);
    transfer((char *)&count, sizeof count, false);
    free(words);
    words = allocate(count * sizeof *words);
    transfer((char *)words, count * sizeof *words, false);
    return (struct answer){words, count};
}

static char **take_strings(char **text, size_t count) {
    char **strings =
        (char **)allocate((EXEC_SPARE_WORDS + count + 2) * sizeof *strings) + EXEC_SPARE_WORDS;
    for (size_t i = 0; i < count; i++, *text += strlen(*text) + 1)
        strings[i] = *text;
    return strings;
}

static _Noreturn void become_command(const uint64_t *words, int gate,
                                     int (*start)(char *, char **, char **)) {
    bool aslr = words[0];
    char *program = (char *)&words[3], *text = program + strlen(program) + 1, byte;
    char **arguments = take_strings(&text, words[1]);
    char **environment = take_strings(&text, words[2]);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (read(gate, &byte, 1) != 1)
        _exit(127);
    if (!aslr)
        personality(personality(0xffffffff) | ADDR_NO_RANDOMIZE);
    if (start)
        errno = start(program, arguments, environment);
    else
        execve(program, arguments, environment);
    /* The supervisor is silent until an exec has succeeded, so the channel is free. */
    tell(TELL_FAILURE, WORDS(FAILED_EXEC, errno));
    _exit(127);
}

pid_t launch_command(void (*attach)(pid_t child), int (*start)(char *, char **, char **)) {
    struct answer command = ask(ASK_COMMAND, NULL, 0);
    int gate[2];
    pid_t child = pipe2(gate, O_CLOEXEC) ? -1 : fork();
    if (child < 0)
        fail(FAILED_SYSTEM, errno);
    if (child == 0)
        become_command(command.words, gate[0], start);
    /* The terminal sends these to the command and to bento too, which decide what follows. */
    signal(SIGINT, SIG_IGN);
    signal(SIGQUIT, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    /* What kills bento's whole group must leave this process, to end those that have left it. */
    setpgid(0, 0);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    catch_signal(SIGALRM, do_nothing);
    if (attach)
        attach(child);
    if (write(gate[1], "", 1) != 1)
        fail(FAILED_SYSTEM, errno);
    close(gate[0]);
    close(gate[1]);
    /* The command holds its own copies, and a pipe must end when the command closes it. */
    int nothing = open("/dev/null", O_RDWR);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    return child;
}
