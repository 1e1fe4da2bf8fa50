/* Small things that are safe in a signal handler. */
#include "preload.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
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

void lock_process(struct section *section) {
    enter_section(section);
    pthread_mutex_lock(&process->lock);
}

void unlock_process(const struct section *section) {
    pthread_mutex_unlock(&process->lock);
    leave_section(section);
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

bool path_of_descriptor(int descriptor, char *path) {
    char link[64];
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = '\0';
    return length > 0;
}
