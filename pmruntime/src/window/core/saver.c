/* Starting a saver thread, and waking it when there is enough to save. */
#include "core.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

void pmri_announce(struct event *event) {
    event->count++;
    if (event->sleepers)
        NEXT(syscall)(SYS_futex, &event->count, FUTEX_WAKE, INT_MAX);
}

void pmri_await(struct event *event, unsigned seen, int milliseconds) {
    struct timespec limit = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    event->sleepers++;
    NEXT(syscall)(SYS_futex, &event->count, FUTEX_WAIT, seen, &limit);
    event->sleepers--;
}

void pmri_await_work(struct event *doorbell, int gather, int period, enum work (*look)(void *),
                     void *context) {
    for (int64_t due = 0;;) {
        unsigned seen = doorbell->count;
        enum work work = look(context);
        int64_t now = pmri_nanoseconds() / 1000000;
        due = work == NO_WORK ? 0 : due ? due : now + gather;
        if (work == URGENT_WORK || (due && now >= due))
            return;
        pmri_await(doorbell, seen, due && due - now < period ? due - now : period);
    }
}

bool pmri_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    NEXT(pthread_sigmask)(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    NEXT(pthread_sigmask)(SIG_SETMASK, &before, NULL);
    return !error;
}

int pmri_sync_file(int (*sync)(int), int descriptor) {
    while (sync(descriptor) != 0)
        if (errno != EINTR)
            return errno;
    return 0;
}

int64_t pmri_nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}
