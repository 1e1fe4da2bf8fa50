/* The processes below this one. */
#include <ctype.h>
#include <dirent.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "view.h"

enum { MAX_ADDED_VARIABLES = 16 };

void each_number(const char *folder, void (*visit)(int number, void *context), void *context) {
    DIR *stream = opendir(folder);
    if (!stream)
        return;
    for (struct dirent *entry; (entry = readdir(stream));)
        if (isdigit(*entry->d_name))
            visit(atoi(entry->d_name), context);
    closedir(stream);
}

static const char *read_start(pid_t pid, const char *name, char *text, size_t room) {
    snprintf(text, room, "/proc/%d/%s", pid, name);
    int file = open(text, O_RDONLY);
    ssize_t size = read(file, text, room - 1);
    close(file);
    text[size > 0 ? size : 0] = 0;
    return text;
}

pid_t parent_of(pid_t pid) {
    char text[512];
    const char *after_name = strrchr(read_start(pid, "stat", text, sizeof text), ')');
    return after_name ? atoi(after_name + 4) : 0;
}

pid_t process_of(pid_t tid) {
    char text[512];
    /* Signal 0 only asks whether the thread is the first of its process. */
    if (!syscall(SYS_tgkill, tid, tid, 0) || errno == EPERM)
        return tid;
    const char *field = strstr(read_start(tid, "status", text, sizeof text), "\nTgid:");
    return field ? atoi(field + strlen("\nTgid:")) : tid;
}

struct child_visit {
    pid_t parent;
    void (*visit)(pid_t child);
};

static void visit_if_child(pid_t pid, void *context) {
    const struct child_visit *wanted = context;
    if (parent_of(pid) == wanted->parent)
        wanted->visit(pid);
}

void each_child(pid_t parent, void (*visit)(pid_t child)) {
    each_number("/proc", visit_if_child, &(struct child_visit){parent, visit});
}

static void kill_child(pid_t child) { kill(child, SIGKILL); }

/* Orphans become children, so killing children until none is left kills all. */
void kill_descendants(void) {
    for (pid_t reaped; (reaped = waitpid(-1, NULL, __WALL | WNOHANG)) >= 0;)
        if (!reaped) {
            each_child(getpid(), kill_child);
            usleep(500);
        }
}

/* Returns the wait status, or -1. */
static int run_once(const char *program, char **arguments, char **environment) {
    static volatile int error;
    pid_t child = vfork();
    if (child == 0) {
        setsid();
        execve(program, arguments, environment);
        error = errno;
        _exit(127);
    }
    if (child < 0 || (errno = error))
        return -1;
    int status;
    while (waitpid(-1, &status, __WALL) != child)
        continue;
    kill_descendants();
    return status;
}

void repeat(int requests, const char *program, char **arguments, char **environment) {
    static char text[1 << 16];
    size_t count = 0;
    while (environment[count])
        count++;
    char **all = resize(NULL, (count + MAX_ADDED_VARIABLES + 1) * sizeof *all);
    memcpy(all, environment, count * sizeof *all);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    while (read(requests, text, sizeof text - 1) > 0) {
        char **end = all + count;
        for (char *at = text; *at && end < all + count + MAX_ADDED_VARIABLES; at += strlen(at) + 1)
            *end++ = at;
        *end = NULL;
        int status = run_once(program, arguments, all);
        if (status < 0 || write(requests, &status, sizeof status) < 0)
            return;
    }
    _exit(0);
}
