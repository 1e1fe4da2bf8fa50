/* The notice: however SIGPWR reaches a process of the command, every writer learns of it. */
#include "preload.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

void take_notice(bool survives) {
    struct section section;
    enter_section(&section);
    process->signalled = true;
    family->has_survivor |= survives;
    give_notice();
    wait_for_final_saves();
    show_failure();
    if (!survives) {
        pmri_take_default_action(SIGPWR);
        NEXT(_exit)(128 + SIGPWR); /* The first process of a container cannot kill itself. */
    }
    process->survived_notice = true;
    pmri_announce(&family->progress);
    leave_section(&section);
}

void heed_notice(int descriptor) {
    if (!family->notice || process->signalled || process->survived_notice || process->member ||
        !descriptor_matches(descriptor))
        return;
    take_notice(pmri_program_actions[SIGPWR].sa_handler != SIG_DFL);
    kill(getpid(), SIGPWR);
}

/* Gives notice if the process has one that it blocks. Returns its parent, or 0. */
static pid_t look_for_notice(pid_t pid) {
    char path[32];
    static char status[1 << 16]; /* A long list of groups comes before the signals. */
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    int file = NEXT(open)(path, O_RDONLY);
    ssize_t length = NEXT(read)(file, status, sizeof status - 1);
    NEXT(close)(file);
    status[length > 0 ? length : 0] = '\0';
    const char *pending = strstr(status, "\nShdPnd:"), *parent = strstr(status, "\nPPid:");
    if (pending && strtoull(strchr(pending, ':') + 1, NULL, 16) >> (SIGPWR - 1) & 1)
        give_notice();
    return parent ? atoi(strchr(parent, ':') + 1) : 0;
}

void watch_ancestors(void) {
    if (getpid() == family->head || family->notice)
        return;
    pid_t pid = getppid();
    while (pid > 1 && pid != family->head && pid != family->launcher)
        pid = look_for_notice(pid);
    look_for_notice(family->head);
}

/* A notice that the program read from a descriptor would never come here. */
EXPORT int signalfd(int descriptor, const sigset_t *set, int flags) {
    sigset_t others = {{set->__val[0]}}; /* The kernel's sets have one word. */
    sigdelset(&others, SIGPWR);
    return NEXT(signalfd)(descriptor, &others, flags);
}

static int after_waiting(int number) {
    if (number == SIGPWR && process)
        take_notice(true);
    return number;
}

EXPORT int sigwait(const sigset_t *set, int *number) {
    int error = NEXT(sigwait)(set, number);
    if (!error)
        after_waiting(*number);
    return error;
}

EXPORT int sigwaitinfo(const sigset_t *set, siginfo_t *info) {
    return after_waiting(NEXT(sigwaitinfo)(set, info));
}

EXPORT int sigtimedwait(const sigset_t *set, siginfo_t *info, const struct timespec *limit) {
    return after_waiting(NEXT(sigtimedwait)(set, info, limit));
}
