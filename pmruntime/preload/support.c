/* Small things that are safe in a signal handler. */
#include "preload.h"

#include <dlfcn.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

extern struct next_function __start_next_functions[] __attribute__((visibility("hidden")));
extern struct next_function __stop_next_functions[] __attribute__((visibility("hidden")));

void *next_address(struct next_function *function) {
    if (!function->address)
        function->address = dlsym(RTLD_NEXT, function->name);
    return function->address;
}

void resolve_next_functions(void) {
    for (struct next_function *each = __start_next_functions; each < __stop_next_functions; each++)
        next_address(each);
    dlerror(); /* An older libc lacks a few, and the program must not find that error. */
}

void enter_section(struct section *section) {
    sigset_t all;
    sigfillset(&all);
    section->error = errno;
    NEXT(pthread_sigmask)(SIG_SETMASK, &all, &section->mask);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &section->cancel_state);
}

void leave_section(const struct section *section) {
    pthread_setcancelstate(section->cancel_state, NULL);
    NEXT(pthread_sigmask)(SIG_SETMASK, &section->mask, NULL);
    errno = section->error;
}

void say(const char *format, ...) {
    char line[512] = "bento window: ";
    size_t length = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    va_end(arguments);
    length = strlen(line);
    line[length++] = '\n';
    NEXT(syscall)(SYS_write, STDERR_FILENO, line, length);
}

pid_t thread_id(void) { return NEXT(syscall)(SYS_gettid); }

int64_t nanoseconds_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

void wait_for_change(atomic_uint *word, unsigned seen, int milliseconds) {
    struct timespec limit = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    NEXT(syscall)(SYS_futex, word, FUTEX_WAIT, seen, &limit);
}

void announce_change(atomic_uint *word) {
    ++*word;
    NEXT(syscall)(SYS_futex, word, FUTEX_WAKE, INT_MAX);
}

bool path_of_descriptor(int descriptor, char *path) {
    char link[64];
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = '\0';
    return length > 0;
}
