/* Preloaded, it interrupts a program on a CPU-time clock and unwinds its stack from the handler.
 * Each sample is a line in the file that SAMPLES names: the object and offset of the interrupted
 * frame, and of the outermost frame that was reached. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

static char path[4096];

static _Unwind_Reason_Code note_frame(struct _Unwind_Context *context, void *outermost) {
    if (_Unwind_GetIP(context))
        *(uintptr_t *)outermost = _Unwind_GetIP(context);
    return _URC_NO_REASON;
}

static int describe(char *text, size_t size, uintptr_t address) {
    struct dl_find_object found;
    if (_dl_find_object((void *)address, &found))
        return snprintf(text, size, "? 0 ");
    const struct link_map *map = found.dlfo_link_map;
    const char *name = *map->l_name ? map->l_name : program_invocation_short_name;
    return snprintf(text, size, "%.200s %lu ", name, address - map->l_addr);
}

static void on_tick(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    int saved = errno;
    char line[512];
    uintptr_t outermost = 0;
    int length = describe(line, 256, ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]);
    /* The stack cannot be unwound while libgcc, with libc's memcpy, makes an exception land. */
    if (!strstr(line, "/libgcc_s.so") && !strstr(line, "/libc.so"))
        _Unwind_Backtrace(note_frame, &outermost);
    length += describe(line + length, 256, outermost);
    line[length - 1] = '\n';
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || write(file, line, length) != length)
        abort();
    close(file);
    errno = saved;
}

__attribute__((constructor)) static void start(void) {
    /* The program may overwrite its environment, and the unwinder sets itself up on first use. */
    snprintf(path, sizeof path, "%s", getenv("SAMPLES"));
    uintptr_t outermost;
    _Unwind_Backtrace(note_frame, &outermost);
    struct sigaction action = {.sa_sigaction = on_tick, .sa_flags = SA_SIGINFO | SA_RESTART};
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN + 3};
    struct itimerspec often = {{0, 1000000}, {0, 1000000}};
    timer_t timer;
    if (sigaction(event.sigev_signo, &action, 0) ||
        timer_create(CLOCK_PROCESS_CPUTIME_ID, &event, &timer) ||
        timer_settime(timer, 0, &often, 0))
        abort();
}
