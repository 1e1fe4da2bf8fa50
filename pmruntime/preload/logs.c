/* Log files: counting their writes, and deciding whether a sync may be deferred. */
#include "preload.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* What a descriptor was last found to be. A stale answer can misplace a count, but never a debt,
 * since each sync asks the kernel for its file. */
enum { UNKNOWN, OTHER, SYNCHRONOUS, FIRST_LOG };

enum { MOST_BYTES_DIRTIED_A_NANOSECOND = 16, SYNCS_BEFORE_JUDGING = 1000 };

struct log *find_log(const struct stat *file) {
    for (struct log *log = process->logs; log < process->logs + process->logs_used; log++)
        if (log->used && log->inode == file->st_ino && log->device == file->st_dev)
            return log;
    return NULL;
}

bool has_log(const struct stat *file) {
    struct section section;
    lock_process(&section);
    bool found = find_log(file);
    unlock_process(&section);
    return found;
}

void forget_descriptors(unsigned first, unsigned last) {
    if (process)
        for (unsigned each = first; each <= last && each < CACHED_DESCRIPTORS; each++)
            if (process->descriptors[each] != UNKNOWN)
                process->descriptors[each] = UNKNOWN;
}

static struct tally *tally_of(dev_t device, ino_t inode) {
    return &family->tallies[(inode + 31 * device) % TALLIES];
}

static int kind_of(int descriptor) {
    bool is_cached = (unsigned)descriptor < CACHED_DESCRIPTORS;
    int kind = is_cached ? process->descriptors[descriptor] : UNKNOWN;
    if (kind != UNKNOWN)
        return kind;
    struct section section;
    struct stat file;
    lock_process(&section);
    int flags = fcntl(descriptor, F_GETFL);
    if (flags >= 0 && fstat(descriptor, &file) == 0) {
        struct log *log = find_log(&file);
        kind = flags & O_DSYNC ? SYNCHRONOUS : log ? FIRST_LOG + (log - process->logs) : OTHER;
        if (is_cached)
            process->descriptors[descriptor] = kind;
    }
    unlock_process(&section);
    return kind;
}

/* After a notice, only a program that outlives the signal goes on, and then with real syncs. */
static void wait_out_notice(void) {
    for (unsigned seen; seen = family->progress.count, family->notice && !process->survived_notice;)
        wait_for_progress(seen);
}

/* Returns false if the write is not to be counted. Holds `lock`, but not while it waits. */
static bool reserve(struct log *log, size_t bytes) {
    log->writers++;
    for (;;) {
        unsigned seen = family->progress.count;
        if (!may_defer())
            break;
        if (try_reserve(bytes, true))
            return true;
        pthread_mutex_unlock(&process->lock);
        wait_for_progress(seen);
        pthread_mutex_lock(&process->lock);
    }
    log->writers--;
    return false;
}

int begin_write(struct pending_write *write, int descriptor, size_t bytes, bool synchronous) {
    write->log = NULL;
    if (!process || !bytes || is_in_section())
        return 0;
    heed_notice(descriptor);
    if (!family->members_used)
        return 0;
    int kind = kind_of(descriptor);
    if (synchronous || kind == SYNCHRONOUS)
        return finish_real_sync(barrier(), 0) ? errno : 0;
    if (kind < FIRST_LOG)
        return 0;

    struct log *log = &process->logs[kind - FIRST_LOG];
    if (bytes != UNKNOWN_LENGTH)
        pthread_testcancel();
    lock_process(&write->section);
    /* Its offset is not yet known, so it may touch one page more than it fills. */
    size_t most = bytes <= family->window / 2 - PAGE_BYTES ? whole_pages(bytes) + PAGE_BYTES : 0;
    write->bytes = bytes;
    write->reserved = log->used && most && reserve(log, most) ? most : 0;
    write->log = log->used ? log : NULL;
    if (write->reserved) {
        tally_of(log->device, log->inode)->started += bytes;
        pthread_mutex_unlock(&process->lock);
        return 0;
    }
    if (write->log) {
        log->counted = false;
        log->uncounted_writers++;
    }
    pthread_mutex_unlock(&process->lock);
    wait_out_notice();
    leave_section(&write->section);
    /* With nothing owed on the file, a notice need not save this write. */
    barrier();
    return 0;
}

static size_t pages_touched(const struct log *log, off_t start, off_t end) {
    bool continues = log->unsaved && start == log->last_end;
    return whole_pages(end) - (continues ? whole_pages(start) : (size_t)start & -PAGE_BYTES);
}

ssize_t end_write(struct pending_write *write, int descriptor, off_t offset, ssize_t result) {
    struct log *log = write->log;
    if (!log)
        return result;
    if (write->reserved)
        write->section.error = errno;
    else
        enter_section(&write->section);
    if (write->reserved && result > 0 && offset < 0)
        offset = lseek(descriptor, 0, SEEK_CUR) - result;
    pthread_mutex_lock(&process->lock);
    if (write->reserved) {
        size_t dirtied = result <= 0  ? 0
                         : offset < 0 ? write->reserved
                                      : pages_touched(log, offset, offset + result);
        log->last_end = offset + result;
        log->unsaved += dirtied;
        process->explained += dirtied;
        log->writers--;
        process->member->unsaved -= write->reserved - dirtied;
        tally_of(log->device, log->inode)->finished += write->bytes;
    } else {
        log->uncounted_writers--;
        log->uncounted_writes++;
    }
    unlock_process(&write->section);
    return result;
}

/* A file as a sync found it. The tally is read first, so that it errs towards what was seen. */
struct sighting {
    uint64_t tally;
    struct stat file;
};

static bool look_at(int descriptor, const struct log *log, struct sighting *sighting) {
    sighting->tally = tally_of(log->device, log->inode)->finished;
    return fstat(descriptor, &sighting->file) == 0 && find_log(&sighting->file) == log;
}

/* The usual sync follows a counted write, and then the file's time tells nothing. Asking for it
 * would make the kernel journal a finer one at the next write. Holds `lock`. */
static struct log *glance_at(int descriptor, struct sighting *sighting) {
    int kind = (unsigned)descriptor < CACHED_DESCRIPTORS ? process->descriptors[descriptor] : OTHER;
    struct log *log = kind >= FIRST_LOG ? &process->logs[kind - FIRST_LOG] : NULL;
    if (!log || !log->used || log->needs_times)
        return NULL;
    struct statx file;
    sighting->tally = tally_of(log->device, log->inode)->finished;
    if (sighting->tally == log->tally ||
        statx(descriptor, "", AT_EMPTY_PATH, STATX_INO | STATX_SIZE, &file) != 0)
        return NULL;
    sighting->file = (struct stat){.st_dev = makedev(file.stx_dev_major, file.stx_dev_minor),
                                   .st_ino = file.stx_ino,
                                   .st_size = file.stx_size,
                                   .st_mtim.tv_nsec = UTIME_OMIT};
    return find_log(&sighting->file) == log ? log : NULL;
}

static void remember(struct log *log, const struct sighting *sighting) {
    log->tally = sighting->tally;
    log->size = sighting->file.st_size;
    log->modified = sighting->file.st_mtim;
}

static void explain_real_syncs(int descriptor, const char *reason) {
    static atomic_bool explained;
    char path[PATH_MAX];
    if (!atomic_exchange(&explained, true) && path_of_descriptor(descriptor, path))
        say("%s %s", path, reason);
}

static size_t bytes_dirtied(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (size_t)usage.ru_oublock * 512 : 0;
}

/* A file's size and time do not show an uncounted write beside a counted one, but the kernel's
 * count for the process does. That also covers other files, so it may err towards a real sync. */
static bool has_dirtied_much_unseen(void) {
    size_t much = family->window / 16;
    int64_t now = pmri_nanoseconds();
    if (now < process->next_count)
        return false;
    process->next_count = now + much / MOST_BYTES_DIRTIED_A_NANOSECOND;
    size_t dirtied = bytes_dirtied(), unseen = dirtied - process->dirtied;
    unseen -= unseen < process->explained ? unseen : process->explained;
    bool is_much = unseen > much;
    process->dirtied = is_much ? dirtied : dirtied - unseen;
    process->explained = 0;
    return is_much;
}

/* Whether the writes that were seen account for all that has happened to the file. */
static bool is_accounted_for(struct log *log, const struct stat *file, int descriptor) {
    uint64_t started = tally_of(log->device, log->inode)->started, seen = started - log->tally;
    if (!seen && !log->mapped && log->modified.tv_nsec == UTIME_OMIT) {
        log->needs_times = true;
        return false;
    }
    bool touched = file->st_mtim.tv_sec != log->modified.tv_sec ||
                   file->st_mtim.tv_nsec != log->modified.tv_nsec;
    if (file->st_size > log->size + (off_t)seen || (touched && !seen && !log->mapped)) {
        explain_real_syncs(descriptor, "was changed in a way that the window cannot count, such "
                                       "as through stdio. A sync after such a change stays real");
        return false;
    }
    /* Timestamps are coarse, so a file must also have been written in a way that is seen. */
    return log->mapped || started != log->tally_when_saved;
}

int finish_real_sync(int barrier_error, int result) {
    int error = result != 0 ? errno : barrier_error;
    if (barrier_error && process->member) {
        process->member->untold_error = 0;
        show_failure();
    }
    return error ? fail_with(error) : 0;
}

/* Returns the file's log, if it has or can get one. Holds `lock`, but not while it opens one. */
static struct log *log_for(int descriptor, const struct stat *file) {
    struct log *log = find_log(file);
    if (log || !S_ISREG(file->st_mode) || !file->st_nlink || family->notice)
        return log;
    pthread_mutex_unlock(&process->lock);
    bool wanted =
        descriptor_matches(descriptor) && (process->member || (!is_in_handler() && start_saver()));
    if (wanted)
        open_in_saver(descriptor, file);
    pthread_mutex_lock(&process->lock);
    log = find_log(file);
    if (wanted && !log)
        explain_real_syncs(descriptor, "keeps its real syncs, since the saver cannot open it");
    return log;
}

void note_mapped_file(int descriptor, const struct stat *file) {
    pthread_mutex_lock(&process->lock);
    struct log *log = log_for(descriptor, file);
    if (log)
        log->mapped = true;
    pthread_mutex_unlock(&process->lock);
}

void count_sync(bool waits) {
    family->waited_syncs += waits;
    if (++family->syncs == SYNCS_BEFORE_JUDGING)
        judge_syncs();
}

int sync_descriptor(int descriptor, int (*real_sync)(int)) {
    struct sighting now;
    if (!process || is_in_section())
        return real_sync(descriptor);
    pthread_testcancel();
    heed_notice(descriptor);
    struct section section;
    lock_process(&section);
    struct log *log = glance_at(descriptor, &now);
    if (!log && fstat(descriptor, &now.file) == 0) {
        log = log_for(descriptor, &now.file);
        log = log && look_at(descriptor, log, &now) ? log : NULL;
    }
    bool is_hiding = log && has_dirtied_much_unseen();
    if (is_hiding && log->counted)
        explain_real_syncs(descriptor, "gets a real sync whenever the program has written much "
                                       "that the window cannot count, such as through stdio");
    bool deferred = log && !is_hiding && log->counted && may_defer() &&
                    is_accounted_for(log, &now.file, descriptor);
    unsigned uncounted_before = log ? log->uncounted_writes : 0;
    if (log)
        count_sync(!deferred);
    if (deferred) {
        remember(log, &now);
        defer(&log->owed);
    } else if (log) {
        log->counted = false;
        forget_descriptors(descriptor, descriptor);
    }
    pthread_mutex_unlock(&process->lock);
    if (log && !deferred)
        wait_out_notice();
    leave_section(&section);
    if (deferred)
        return 0;

    int barrier_error = barrier();
    int result = finish_real_sync(barrier_error, real_sync(descriptor));
    if (!log)
        return result;
    lock_process(&section);
    if (find_log(&now.file) == log) {
        if (log->error) {
            result = -1;
            section.error = log->error;
        }
        log->counted =
            result == 0 && !log->uncounted_writers && log->uncounted_writes == uncounted_before;
        log->tally_when_saved = now.tally;
        remember(log, &now);
    }
    unlock_process(&section);
    return result;
}
