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

/* How long a deferred sync waits for others to share its save. */
enum { GATHER_MILLISECONDS = 100, WATCH_MILLISECONDS = 10 };

static struct event started;

void defer(atomic_bool *owed) {
    process->member->owing = true;
    if (!atomic_exchange(owed, true))
        pmri_announce(&process->member->doorbell);
}

void record_failure(int error) {
    process->failure = error;
    if (process->member)
        process->member->untold_error = error;
}

void show_failure(void) {
    if (process->failure && !atomic_exchange(&process->failure_shown, true))
        say("a save failed, so acknowledged writes may be lost: %s",
            strerrordesc_np(process->failure));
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
    pmri_announce(&family->progress);
}

/* Called with `lock`, which it gives up meanwhile. */
static void save_log(struct log *log) {
    size_t bytes = log->unsaved;
    log->unsaved = 0;
    log->owed = false;
    pthread_mutex_unlock(&process->lock);
    int error = pmri_sync_file(NEXT(fsync), log->descriptor);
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
    bool owes_msync = atomic_exchange(&process->pools_owed, false);
    bool syncs_pools = owes_msync || process->pool_bytes;
    size_t closed_bytes = 0;
    if (is_final || makes_room || process->leaving) {
        protect_pools();
        closed_bytes = process->pool_bytes;
        process->pool_bytes = 0;
    }
    bool is_awaited = ticket != member->completed;
    family->waited_syncs += is_awaited && owes_msync;
    for (struct log *log = process->logs; log < process->logs + process->logs_used; log++) {
        family->waited_syncs += is_awaited && log->owed;
        if (log->owed || (log->unsaved && makes_room && !is_final))
            save_log(log);
    }
    pthread_mutex_unlock(&process->lock);
    if (syncs_pools)
        sync_pools();

    pthread_mutex_lock(&process->lock);
    member->unsaved -= closed_bytes;
    member->owing = has_deferred_sync() || process->pool_bytes;
    member->completed = ticket;
    member->saved_for_notice = is_final;
    pthread_mutex_unlock(&process->lock);
    pmri_announce(&family->progress);
}

/* Between them, the savers watch about every WATCH_MILLISECONDS. The head has its listener. */
static int watch_period(void) {
    size_t period = WATCH_MILLISECONDS * (size_t)family->members_active;
    return process->pid == family->head ? IDLE_MILLISECONDS : smaller(period, IDLE_MILLISECONDS);
}

static enum work look_for_work(void *context) {
    static int64_t next_watch;
    struct member *member = context;
    int64_t now = pmri_nanoseconds() / 1000000;
    if (now >= next_watch) {
        next_watch = now + watch_period();
        watch_ancestors();
        drop_deleted_logs();
    }
    if (family->notice && !member->saved_for_notice)
        return URGENT_WORK;
    if (process->opening.path)
        open_requested_log();
    if (member->wants_room || member->requested != member->completed)
        return URGENT_WORK;
    return has_deferred_sync() ? WORK_TO_GATHER : NO_WORK;
}

static void *run_saver(void *unused) {
    bool has_own_table = NEXT(syscall)(SYS_close_range, 0, ~0u, CLOSE_RANGE_UNSHARE) == 0;
    struct member *member = process->member = has_own_table ? join_family() : NULL;
    pmri_announce(&started);
    while (member) {
        pmri_await_work(&member->doorbell, GATHER_MILLISECONDS, watch_period(), look_for_work,
                        member);
        save(member);
        /* The notice may have been given to another process. */
        if (member->saved_for_notice && !atomic_exchange(&process->signalled, true))
            kill(getpid(), SIGPWR);
    }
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
    pmri_mask_signal(SIG_UNBLOCK, SIGPWR);
    pmri_mask_signal(SIG_UNBLOCK, SIGSEGV);
    while (!program_has_ended()) {
        sleep(1);
        show_failure();
    }
    exit(0);
    return unused;
}

static bool start_thread(void *(*run)(void *)) {
    pthread_t thread;
    return pmri_start_thread(&thread, run, NULL) && pthread_detach(thread) == 0;
}

bool start_saver(void) {
    pthread_mutex_lock(&process->start_lock);
    if (!process->member && !process->cannot_start && !is_in_borrowed_memory()) {
        unsigned before = started.count;
        if (start_thread(run_listener) && start_thread(run_saver))
            while (started.count == before)
                pmri_await(&started, before, IDLE_MILLISECONDS);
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
    snprintf(path, sizeof path, "/proc/self/task/%d/fd/%d", gettid(), descriptor);
    pthread_mutex_lock(&process->start_lock);
    process->opening.file = file;
    process->opening.path = path;
    pmri_announce(&process->member->doorbell);
    for (unsigned seen; seen = family->progress.count, process->opening.path;)
        wait_for_progress(seen);
    pthread_mutex_unlock(&process->start_lock);
}
