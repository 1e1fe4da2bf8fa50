/*
 * Save windows for unmodified programs: the inside of libpmruntime-window.so.
 *
 * Two promises are kept apart. A deferred sync is *owed* until a real sync of the whole file has
 * succeeded, however the file was written, so a notice loses nothing. Writes are *counted* only to
 * bound the time that this takes, and a sync stays real whenever the count is in doubt.
 *
 * No handler runs on a thread that holds a lock here, and the holder never stores to a pool. The
 * wrappers are therefore as safe in a signal handler as the calls that they wrap.
 */
#pragma once

#include "core.h"

#include <errno.h>
#include <sys/stat.h>

enum {
    MOST_MEMBERS = 4096,
    MOST_LOGS = 256,
    MOST_POOLS = 1024,
    CACHED_DESCRIPTORS = 1 << 16,
    TALLIES = 1021,
};

#define EXPORT __attribute__((visibility("default")))
#define ALIAS(name, target) EXPORT extern __typeof__(name) name __attribute__((alias(#target)))

/* A process that has a saver thread, as the others see it. */
struct member {
    pthread_mutex_t alive; /* robust, and held by the saver, so that its death shows */
    atomic_bool active;
    atomic_bool owing; /* it has acknowledged something that is not yet saved */
    atomic_bool wants_room, saved_for_notice;
    atomic_int untold_error; /* of a failed save, until a sync has returned it */
    struct event doorbell;
    atomic_uint requested, completed;
    atomic_size_t unsaved;
};

/* The bytes of the writes to a file that any member has seen. Files may share a tally. */
struct tally {
    _Atomic uint64_t started, finished;
};

/* A command and its descendants share one window, one notice and their barriers. */
struct family {
    uint64_t cookie;
    size_t window;
    pid_t head, launcher; /* the command's first process, and its parent */
    atomic_bool notice, has_survivor, matched, judged;
    struct event progress; /* whenever a waiter should look again */
    _Atomic int64_t next_search_for_dead;
    atomic_size_t syncs, waited_syncs; /* of matching files; and those that waited for the disk */
    atomic_int members_used, members_active;
    struct member members[MOST_MEMBERS];
    struct tally tallies[TALLIES];
};

/* A matching file that this process has synced or mapped. */
struct log {
    bool used;
    dev_t device;
    ino_t inode;
    int descriptor; /* in the saver's own table */
    int error;      /* for good, since the kernel drops the pages that it fails to write */
    atomic_bool owed;
    bool mapped;
    bool counted;     /* everything that is dirty has been counted */
    bool needs_times; /* it has been synced with no counted write since the last sync */
    unsigned writers, uncounted_writers, uncounted_writes;
    size_t unsaved;
    off_t last_end;
    /* The file and its tally at the last sync, and the tally at the last real one. */
    off_t size;
    struct timespec modified; /* UTIME_OMIT if it was not asked for */
    uint64_t tally, tally_when_saved;
};

/* A fork wipes this to zeros, which is the state of a process that owes nothing. */
struct process {
    pthread_mutex_t start_lock;   /* taken first; guards starting the threads, and `opening` */
    pthread_mutex_t mapping_lock; /* keeps the pools' mappings in place */
    pthread_mutex_t lock;         /* taken last; guards the rest */
    struct member *_Atomic member;
    pid_t pid;
    bool cannot_start;
    _Atomic pid_t leaving; /* the thread that is in exit or exec */
    atomic_int failure;
    atomic_bool failure_shown, signalled, survived_notice, pools_owed;
    struct {
        const char *_Atomic path;
        const struct stat *file;
    } opening;
    size_t dirtied, explained; /* bytes of pages: by the kernel's count, and by counted writes */
    int64_t next_count;        /* before that time, too little can have been dirtied to matter */
    size_t pool_bytes, pool_bytes_since_failure;
    atomic_int logs_used;
    struct log logs[MOST_LOGS];
    _Atomic int16_t descriptors[CACHED_DESCRIPTORS];
};

/* Both are null if the library is loaded but has no window. */
extern struct family *family;
extern struct process *process;

/* Holds off signal handlers and cancellation, and keeps errno. */
struct section {
    int cancel_state, error;
};

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t whole_pages(size_t bytes) { return (bytes + PAGE_BYTES - 1) & -PAGE_BYTES; }

static inline int fail_with(int error) {
    errno = error;
    return -1;
}

static inline bool may_defer(void) {
    return process->member && !family->notice && !process->leaving && !process->failure;
}

/* support.c */
void resolve_next_functions(void);
/* A section that holds `lock`. */
void lock_process(struct section *section);
void unlock_process(const struct section *section);
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* `path` has PATH_MAX bytes. */
bool path_of_descriptor(int descriptor, char *path);

/* startup.c */
void start_library(void);
/* Whether this is a child of vfork, whose memory is still its parent's. */
bool is_in_borrowed_memory(void);
/* Saves what this process owes, and defers nothing more. Returns an error that it was not told. */
int prepare_to_leave(void);
void cancel_leaving(void);
/* Says so, once, if no file has matched, or nearly every sync has waited for the disk. */
void judge_syncs(void);

/* patterns.c */
bool read_patterns(const char *lines);
bool descriptor_matches(int descriptor);

/* family.c */
int find_family(size_t window);
bool is_last_of_family(void);
struct member *join_family(void);
/* Takes room in the window, or asks the savers to make some. */
bool try_reserve(size_t bytes, bool save_early);
void wait_for_progress(unsigned seen);
void save_member(struct member *member);
/* Completes every deferred sync of the family. Returns an error that no sync has yet returned. */
int barrier(void);
void give_notice(void);
void wait_for_final_saves(void);

/* saver.c. The first two need a section. */
bool start_saver(void);
void open_in_saver(int descriptor, const struct stat *file);
/* These two need `lock`. */
void defer(atomic_bool *owed);
void record_failure(int error);
/* Not for the saver, which has no standard error. */
void show_failure(void);

/* logs.c. The first needs `lock`. */
struct log *find_log(const struct stat *file);
void forget_descriptors(unsigned first, unsigned last);
void count_sync(bool waits);
int sync_descriptor(int descriptor, int (*real_sync)(int));
/* What a real sync returns, given the barrier's result and its own. */
int finish_real_sync(int barrier_error, int result);
/* Needs a section. */
void note_mapped_file(int descriptor, const struct stat *file);
bool has_log(const struct stat *file);
struct pending_write {
    struct log *log;
    size_t bytes, reserved;
    struct section section;
};
#define UNKNOWN_LENGTH SIZE_MAX
/* Returns an error, or 0 if the write may go ahead. An offset of -1 is the descriptor's own. */
int begin_write(struct pending_write *write, int descriptor, size_t bytes, bool synchronous);
ssize_t end_write(struct pending_write *write, int descriptor, off_t offset, ssize_t result);

/* pools.c */
bool overlaps_pool(void *address, size_t bytes);
/* Returns false if the fault is the program's own. */
bool admit_store(void *address, const sigset_t *program_mask);
void protect_pools(void);
void sync_pools(void);

/* signals.c */
void take_signal(int number);
void enter_section(struct section *section);
void leave_section(const struct section *section);
bool is_in_section(void);
/* There, libc's locks may be held, so nothing may allocate or start a thread. */
bool is_in_handler(void);
void assume_handler(void);

/* notice.c */
/* Stops and saves the whole command. This process then dies, unless it `survives`. */
void take_notice(bool survives);
/* A process with no saver learns of the notice here, when it uses a matching file. */
void heed_notice(int descriptor);
/* A process with no saver may block the notice, so the savers below it look for that. */
void watch_ancestors(void);
