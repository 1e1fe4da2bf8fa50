/* The thread that really syncs, and the thread that listens for a notice.
 *
 * The saver has a descriptor table of its own, and opens each file afresh. The program can thus
 * neither close nor inherit its descriptors, and they neither keep nor drop the program's locks. */
#include "preload.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef CLOSE_RANGE_UNSHARE
#define CLOSE_RANGE_UNSHARE 2
#endif

/* How long a deferred sync waits for others to share its save, and how often an idle saver looks
 * for deleted files. */
enum { GATHER_MILLISECONDS = 100, IDLE_MILLISECONDS = 1000 };

static atomic_uint start_finished;

void defer(atomic_bool *owed) {
    process->member->owing = true;
    if (!atomic_exchange(owed, true))
        announce_change(&process->member->doorbell);
}

void record_failure(int error) {
    process->failure = error;
    if (process->member)
        process->member->untold_error = error;
}

void show_failure(void) {
    if (process->failure && !atomic_exchange(&process->failure_shown, true))
        say("a save failed, so acknowledged writes may be lost: %s", strerror(process->failure));
}

static bool is_idle(const struct log *log) {
    return log->used && !log->owed && !log->writers && !log->uncounted_writers;
}

static void drop_log(struct log *log) {
    int descriptor = log->descriptor;
    process->member->unsaved -= log->unsaved;
    *log = (struct log){.used = false};
    forget_descriptors(0, -1);
    /* The last close of a large, deleted file takes long. */
    pthread_mutex_unlock(&process->lock);
    NEXT(syscall)(SYS_close, descriptor);
    pthread_mutex_lock(&process->lock);
}

static void drop_deleted_logs(void) {
    pthread_mutex_lock(&process->lock);
    for (struct log *log = process->logs; log < process->logs + process->logs_used; log++) {
        struct stat file;
        if (is_idle(log) && fstat(log->descriptor, &file) == 0 && file.st_nlink == 0)
            drop_log(log);
    }
    pthread_mutex_unlock(&process->lock);
}

static struct log *make_place(void) {
    static unsigned hand;
    for (struct log *log = process->logs; log < process->logs + process->logs_used; log++)
        if (!log->used)
            return log;
    if (process->logs_used < MOST_LOGS)
        return &process->logs[process->logs_used++];
    for (int tried = 0; tried < MOST_LOGS; tried++) {
        struct log *log = &process->logs[hand++ % MOST_LOGS];
        if (is_idle(log) && !log->unsaved && !log->error) {
            drop_log(log);
            return log;
        }
    }
    return NULL;
}

static void open_requested_log(void) {
    const struct stat *wanted = process->opening.file;
    struct stat file;
    int descriptor = NEXT(open)(process->opening.path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    bool same = descriptor >= 0 && fstat(descriptor, &file) == 0 && file.st_dev == wanted->st_dev &&
                file.st_ino == wanted->st_ino;
    pthread_mutex_lock(&process->lock);
    struct log *log = same && !find_log(&file) ? make_place() : NULL;
    if (log) {
        *log = (struct log){true, file.st_dev, file.st_ino, .descriptor = descriptor};
        forget_descriptors(0, -1);
    }
    pthread_mutex_unlock(&process->lock);
    if (!log && descriptor >= 0)
        NEXT(syscall)(SYS_close, descriptor);
    process->opening.path = NULL;
    announce_change(&family->progress);
}

static int sync_file(int descriptor) {
    while (NEXT(fsync)(descriptor) != 0)
        if (errno != EINTR)
            return errno;
    return 0;
}

/* Called with `lock`, which it gives up meanwhile. */
static void save_log(struct log *log) {
    size_t bytes = log->unsaved;
    log->unsaved = 0;
    log->owed = false;
    pthread_mutex_unlock(&process->lock);
    int error = sync_file(log->descriptor);
    pthread_mutex_lock(&process->lock);
    if (error)
        record_failure(log->error = error);
    process->member->unsaved -= bytes;
}

static bool has_deferred_sync(void) {
    bool deferred = process->pools_owed;
    for (struct log *log = process->logs; log < process->logs + process->logs_used; log++)
        deferred |= log->owed;
    return deferred;
}

static void save(struct member *member) {
    pthread_mutex_lock(&process->lock);
    unsigned ticket = member->requested;
    bool is_final = family->notice, makes_room = atomic_exchange(&member->wants_room, false);
    bool syncs_pools = atomic_exchange(&process->pools_owed, false) || process->pool_bytes;
    size_t closed_bytes = 0;
    if (is_final || makes_room || process->leaving) {
        protect_pools();
        closed_bytes = process->pool_bytes;
        process->pool_bytes = 0;
    }
    for (struct log *log = process->logs; log < process->logs + process->logs_used; log++)
        if (log->owed || (log->unsaved && makes_room && !is_final))
            save_log(log);
    pthread_mutex_unlock(&process->lock);
    if (syncs_pools)
        sync_pools();

    pthread_mutex_lock(&process->lock);
    member->unsaved -= closed_bytes;
    member->owing = has_deferred_sync() || process->pool_bytes;
    member->completed = ticket;
    member->saved_for_notice = is_final;
    pthread_mutex_unlock(&process->lock);
    announce_change(&family->progress);
}

/* The notice was given to another process. */
static void pass_notice_on(void) {
    process->signalled = true;
    kill(getpid(), SIGPWR);
}

static _Noreturn void serve(struct member *member) {
    for (int64_t due = 0;;) {
        unsigned seen = member->doorbell;
        int64_t now = nanoseconds_now() / 1000000;
        bool has_notice = family->notice && !member->saved_for_notice;
        pthread_mutex_lock(&process->lock);
        if (!due && has_deferred_sync())
            due = now + GATHER_MILLISECONDS;
        pthread_mutex_unlock(&process->lock);
        if (process->opening.path && !has_notice) {
            open_requested_log();
        } else if (has_notice || member->wants_room || member->requested != member->completed ||
                   (due && now >= due)) {
            save(member);
            due = 0;
            if (member->saved_for_notice && !process->signalled)
                pass_notice_on();
        } else {
            drop_deleted_logs();
            wait_for_change(&member->doorbell, seen, due ? due - now : IDLE_MILLISECONDS);
        }
    }
}

static void *run_saver(void *unused) {
    struct member *member = NULL;
    if (NEXT(syscall)(SYS_close_range, 0, ~0u, CLOSE_RANGE_UNSHARE) == 0)
        member = join_family();
    process->member = member;
    announce_change(&start_finished);
    if (member)
        serve(member);
    return unused;
}

/* Whether the main thread has called pthread_exit, and only the two threads here still run. */
static bool program_has_ended(void) {
    enum { DOT_LINKS = 2, REMAINING_TASKS = 3 };
    struct stat tasks;
    char byte;
    return readlink("/proc/self/exe", &byte, 1) < 0 && errno == ENOENT &&
           stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == DOT_LINKS + REMAINING_TASKS;
}

/* The program's own threads may all have SIGPWR blocked. This one also has its descriptors. */
static void *run_listener(void *unused) {
    sigset_t others;
    sigfillset(&others);
    sigdelset(&others, SIGPWR);
    sigdelset(&others, SIGSEGV);
    NEXT(pthread_sigmask)(SIG_SETMASK, &others, NULL);
    while (!program_has_ended()) {
        sleep(1);
        show_failure();
    }
    exit(0);
    return unused;
}

static bool start_thread(void *(*run)(void *)) {
    pthread_t thread;
    return pthread_create(&thread, NULL, run, NULL) == 0 && pthread_detach(thread) == 0;
}

bool start_saver(void) {
    pthread_mutex_lock(&process->start_lock);
    if (!process->member && !process->cannot_start && !is_in_borrowed_memory()) {
        unsigned before = start_finished;
        if (start_thread(run_listener) && start_thread(run_saver))
            while (start_finished == before)
                wait_for_change(&start_finished, before, IDLE_MILLISECONDS);
        process->cannot_start = !process->member;
        if (process->cannot_start)
            say("%s cannot start a saver, so its syncs stay real and it can have no pool. That "
                "needs Linux 5.9, two threads, and at most %d saving processes",
                program_invocation_short_name, MOST_MEMBERS);
    }
    pthread_mutex_unlock(&process->start_lock);
    return process->member;
}

void open_in_saver(int descriptor, const struct stat *file) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/fd/%d", thread_id(), descriptor);
    pthread_mutex_lock(&process->start_lock);
    process->opening.file = file;
    process->opening.path = path;
    announce_change(&process->member->doorbell);
    for (unsigned seen; seen = family->progress, process->opening.path;)
        wait_for_progress(seen);
    pthread_mutex_unlock(&process->start_lock);
}
