/*
 * What every save window is made of: write faults, a saver thread, and signal routing.
 *
 * Save-window pools (..) keep their data in DRAM and write it out themselves. The preloaded library
 * (../../../preload) leaves it in the page cache and syncs it. Both are built on this.
 */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* NEXT(f) is libc's own f, even where the preloaded library wraps it. */
#ifdef PMR_PRELOAD
#include "next.h"
#else
#define NEXT(function) function
#endif

enum { PAGE_BYTES = 4096, LONGEST_RUN_BYTES = 1 << 20, STREAMS = 8, IDLE_MILLISECONDS = 1000 };

/* faults.c */

/* Where a run of sequential writes is expected to fault next, and how long the last run was. */
struct stream {
    size_t next, length;
};

/* How many bytes of a pool are opened together, so that the process has mappings enough. */
size_t pmri_unit_bytes(size_t pool_bytes, size_t window_bytes);
/* Offers a sequential writer ever longer runs, so that it rarely faults. The caller shortens
 * `length`, in units, as it must, and sets `next`. */
struct stream *pmri_follow_stream(struct stream streams[STREAMS], size_t first);
bool pmri_is_refused_store(const siginfo_t *info, const ucontext_t *context);

/* saver.c */

/* Works between processes, and in a signal handler. Read `count` before testing the condition. */
struct event {
    atomic_uint count, sleepers;
};

enum work { NO_WORK, WORK_TO_GATHER, URGENT_WORK };

void pmri_announce(struct event *event);
void pmri_await(struct event *event, unsigned seen, int milliseconds);
/* Returns once `look` finds urgent work, or other work that has waited `gather` milliseconds for
 * more. It looks whenever the doorbell rings, and at least every `period` milliseconds. */
void pmri_await_work(struct event *doorbell, int gather, int period, enum work (*look)(void *),
                     void *context);
/* The thread takes none of the program's signals. */
bool pmri_start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
/* Returns an error number. */
int pmri_sync_file(int (*sync)(int), int descriptor);
int64_t pmri_nanoseconds(void);

/* signals.c */

/* What the program wants done with each signal that a window handles first. */
extern struct sigaction pmri_program_actions[NSIG];

static inline bool has_handler(const struct sigaction *action) {
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

/* No other handler runs inside this one, since it might write to a pool too. */
struct sigaction pmri_exclusive_action(void (*handler)(int, siginfo_t *, void *), int flags);
void pmri_mask_signal(int how, int number);
/* Whether the instruction that was running raised the signal. */
bool pmri_is_fault(int number, const siginfo_t *info);
void pmri_take_default_action(int number);
/* Does what the program wants. After an exclusive action, it first sets the handler's mask. */
void pmri_pass_on(int number, siginfo_t *info, ucontext_t *context, bool was_exclusive);
