/* The process that starts the traced command, outlives all its descendants, and talks to bento.
 * Whatever needs a decoder or an ELF reader is asked of bento; see
 * bento/running/tracers/channel.py. */
#ifndef BENTO_SUPERVISOR_H
#define BENTO_SUPERVISOR_H

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum request {
    TELL_EVENTS,
    TELL_CONTENT,
    TELL_THREAD,
    TELL_LOSS,
    TELL_FAILURE,
    TELL_END,
    TELL_PAYLOAD,
    TELL_WITHHELD,
    TELL_ESCAPE,
    TELL_REFUSAL,
    TELL_MAPPED,
    ASK_SETTINGS,
    ASK_COMMAND,
    ASK_MAPS,
    ASK_PATH,
    ASK_BREAKPOINTS,
    ASK_INSTRUCTION,
    ASK_FILE,
    ASK_POOLS,
    ASK_REGION,
    ASK_FRAME,
    ASK_SITE,
    ASK_SHAPE,
    ASK_HOLDS,
    ASK_HOLD_PLAN,
};

enum failure { FAILED_EXEC, FAILED_PTRACE, FAILED_SYSTEM };

/* Valid until the next question. */
struct answer {
    const uint64_t *words;
    size_t count;
};

#define WORDS(...) (const uint64_t[]){__VA_ARGS__}, sizeof((const uint64_t[]){__VA_ARGS__})

/* Set when bento asks for the run to end, or has itself ended. */
extern volatile sig_atomic_t stop_requested;

enum detail { DETAIL_FLUSHES, DETAIL_STORES, DETAIL_ORDER };

extern struct settings {
    uint64_t detail, records_files, all_is_pm, has_client, records_loads;
    int64_t client_output, probe, socket, marks; /* descriptors; the last three are the probe's */
} settings;

void supervisor_start(int argc, char **argv);
/* `attach`, if given, is called before the command's first instruction. `start`, if given,
 * stands for execve, and returns an error number. */
pid_t launch_command(void (*attach)(pid_t child), int (*start)(char *, char **, char **));
/* Its letter in /proc, or zero if it is gone. */
char state_of(pid_t tid);
/* False for a zombie too. */
bool is_running(pid_t tid);
/* No system call is restarted after `handler` has run. */
void catch_signal(int number, void (*handler)(int));
void kill_descendants(void);
_Noreturn void fail(enum failure failure, int error);
void *allocate(size_t size);

void tell(enum request request, const void *body, size_t size);
/* For a body that is sent in several parts. */
void tell_header(enum request request, size_t size);
void tell_part(const void *part, size_t size);
struct answer ask(enum request request, const void *body, size_t size);

#endif
