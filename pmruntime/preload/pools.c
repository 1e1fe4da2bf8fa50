/* Mapped pools. A page is read-only until the window has room for it, and a save that makes room
 * makes every page read-only again. */
#include "preload.h"

#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* One call can cut a pool in three. */
enum { SPARE_POOLS = 2 };

/* A shared mapping of a matching file, or a part of one. Changes need both locks. */
static struct pool {
    char *_Atomic start, *_Atomic end; /* `end` is null in a free place */
    /* A second mapping of the same pages. msync syncs each island of the first by itself. */
    char *shadow;
    int access; /* as the program asked */
    atomic_int error;
    size_t unit;
} pools[MOST_POOLS];
static atomic_int pools_used;
static size_t mapped_bytes;
static struct stream streams[STREAMS];

#define FOR_EACH_POOL(each) for (struct pool *each = pools; each < pools + pools_used; each++)

static struct pool *pool_overlapping(const char *start, size_t bytes) {
    FOR_EACH_POOL(pool)
        if (start < pool->end && (start >= pool->start || (size_t)(pool->start - start) < bytes))
            return pool;
    return NULL;
}

bool overlaps_pool(void *address, size_t bytes) {
    return bytes && pool_overlapping(address, bytes);
}

static bool is_writable(const struct pool *pool) { return pool->end && pool->access & PROT_WRITE; }

static int closed_access(int access) {
    return access & PROT_WRITE ? (access & ~PROT_WRITE) | PROT_READ : access;
}

static void protect(const struct pool *pool) {
    if (is_writable(pool))
        NEXT(mprotect)(pool->start, pool->end - pool->start, closed_access(pool->access));
}

void protect_pools(void) {
    FOR_EACH_POOL(pool)
        protect(pool);
}

static int sync_shadow(const struct pool *pool) {
    return pool->end && NEXT(msync)(pool->shadow, pool->end - pool->start, MS_SYNC) ? errno : 0;
}

void sync_pools(void) {
    pthread_mutex_lock(&process->mapping_lock);
    FOR_EACH_POOL(pool) {
        int error = sync_shadow(pool);
        if (error) {
            pthread_mutex_lock(&process->lock);
            record_failure(pool->error = error);
            pthread_mutex_unlock(&process->lock);
        }
    }
    pthread_mutex_unlock(&process->mapping_lock);
}

static _Noreturn void end_program(const char *reason) {
    show_failure();
    say("%s", reason);
    for (;;)
        pmri_take_default_action(SIGBUS);
}

/* Returns false if the store has to wait. */
static bool open_pages(struct pool *pool, char *address) {
    char *first = pool->start + (address - pool->start) / pool->unit * pool->unit;
    struct stream *stream = pmri_follow_stream(streams, (uintptr_t)first);
    size_t longest = smaller(LONGEST_RUN_BYTES, family->window / 16) / pool->unit;
    stream->length = smaller(stream->length, longest ? longest : 1);
    size_t bytes = smaller(stream->length * pool->unit, pool->end - first);
    if (!try_reserve(bytes, mapped_bytes > family->window)) {
        stream->length /= 2; /* The next try doubles it again. */
        return false;
    }
    stream->next += bytes;
    /* A program that never syncs cannot be told, so it must not run on for ever. */
    if (pool->error && (process->pool_bytes_since_failure += bytes) > 2 * family->window)
        end_program("the program goes on storing to a pool that cannot be saved");
    process->pool_bytes += bytes;
    process->member->owing = true;
    if (NEXT(mprotect)(first, bytes, pool->access) != 0) {
        protect_pools(); /* The process is out of mappings, and this merges the islands. */
        if (NEXT(mprotect)(first, bytes, pool->access) != 0)
            end_program("the program has too many mappings: raise vm.max_map_count");
    }
    return true;
}

bool admit_store(void *address, const sigset_t *program_mask) {
    if (!overlaps_pool(address, 1))
        return false;
    for (;;) {
        struct section section;
        enter_section(&section);
        if (!process->member && !start_saver())
            end_program("a store to a pool would not be saved");
        unsigned seen = family->progress.count;
        pthread_mutex_lock(&process->lock);
        struct pool *pool = pool_overlapping(address, 1);
        bool is_ours = pool && is_writable(pool), stopped = family->notice;
        bool paused = process->leaving && process->leaving != gettid();
        bool opened = is_ours && !stopped && !paused && open_pages(pool, address);
        unlock_process(&section);
        if (opened || !is_ours)
            return is_ours;
        if (stopped)
            NEXT(syscall)(SYS_rt_sigsuspend, program_mask, NSIG / 8); /* no cancellation point */
        else
            wait_for_progress(seen);
    }
}

static void lock_pools(struct section *section) {
    enter_section(section);
    pthread_mutex_lock(&process->mapping_lock);
    pthread_mutex_lock(&process->lock);
}

static void unlock_pools(struct section *section, bool failed) {
    if (failed)
        section->error = errno;
    pthread_mutex_unlock(&process->lock);
    pthread_mutex_unlock(&process->mapping_lock);
    leave_section(section);
}

static bool has_spare_places(void) {
    int spare = MOST_POOLS - pools_used;
    FOR_EACH_POOL(pool)
        spare += !pool->end;
    if (spare > SPARE_POOLS)
        return true;
    say("a process may have at most %d mappings with a window", MOST_POOLS - SPARE_POOLS);
    errno = ENOMEM;
    return false;
}

static struct pool *add_pool(char *start, size_t bytes, char *shadow, int access) {
    struct pool *pool = pools;
    while (pool->end)
        pool++;
    pool->start = start;
    pool->shadow = shadow;
    pool->access = access;
    pool->error = 0;
    pool->unit = pmri_unit_bytes(bytes, family->window);
    pool->end = start + bytes;
    if (pool == pools + pools_used)
        pools_used++;
    return pool;
}

static void split_at(char *address) {
    struct pool *pool = pool_overlapping(address, 1);
    if (!pool || pool->start == address)
        return;
    char *shadow = pool->shadow + (address - pool->start);
    add_pool(address, pool->end - address, shadow, pool->access)->error = pool->error;
    pool->end = address;
}

/* The program has lost these addresses, so their pages are saved while the shadow still has them.
 */
static void remove_range(char *start, size_t bytes) {
    split_at(start);
    split_at(start + bytes);
    for (struct pool *pool; bytes && (pool = pool_overlapping(start, bytes));) {
        int error = sync_shadow(pool);
        if (error)
            record_failure(error);
        mapped_bytes -= pool->end - pool->start;
        NEXT(munmap)(pool->shadow, pool->end - pool->start);
        pool->end = NULL;
    }
}

/* Makes a pool of a mapping that is not writable yet, or else unmaps it. */
static void *track(char *start, size_t bytes, int access) {
    /* A store dirties a whole folio, and reading ahead would make folios larger than a page. */
    if (access & PROT_WRITE)
        madvise(start, bytes, MADV_RANDOM);
    char *shadow = NEXT(mremap)(start, 0, bytes, MREMAP_MAYMOVE);
    if (shadow == MAP_FAILED) {
        NEXT(munmap)(start, bytes);
        errno = ENOMEM;
        return MAP_FAILED;
    }
    NEXT(mprotect)(shadow, bytes, PROT_NONE);
    add_pool(start, bytes, shadow, access);
    mapped_bytes += bytes;
    return start;
}

static bool is_pool_file(int flags, int descriptor, struct stat *file) {
    if (!(flags & MAP_SHARED) || flags & MAP_ANONYMOUS)
        return false;
    start_library();
    return process && fstat(descriptor, file) == 0 && S_ISREG(file->st_mode) &&
           (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDWR &&
           (has_log(file) || descriptor_matches(descriptor));
}

/* What is dirty already was never counted, and what is cached may be in large folios. */
static int prepare_file(int descriptor, const struct stat *file, off_t offset, size_t bytes) {
    struct section section;
    enter_section(&section);
    int result = start_saver() ? 0 : fail_with(ENOMEM);
    if (result == 0) {
        take_signal(SIGSEGV);
        note_mapped_file(descriptor, file);
    }
    if (result == 0 && bytes && (result = (barrier(), NEXT(fdatasync)(descriptor))) == 0)
        posix_fadvise(descriptor, offset, bytes, POSIX_FADV_DONTNEED);
    if (result != 0)
        section.error = errno;
    leave_section(&section);
    return result;
}

EXPORT void *mmap(void *address, size_t length, int access, int flags, int descriptor,
                  off_t offset) {
    struct stat file;
    bool is_pool = is_pool_file(flags, descriptor, &file);
    size_t bytes = whole_pages(length);
    if (!is_pool && !(flags & MAP_FIXED && overlaps_pool(address, bytes)))
        return NEXT(mmap)(address, length, access, flags, descriptor, offset);
    if (is_pool && prepare_file(descriptor, &file, offset, access & PROT_WRITE ? bytes : 0) != 0)
        return MAP_FAILED;
    struct section section;
    lock_pools(&section);
    void *start = !has_spare_places()
                      ? MAP_FAILED
                      : NEXT(mmap)(address, length, is_pool ? closed_access(access) : access,
                                   is_pool ? flags & ~MAP_POPULATE : flags, descriptor, offset);
    if (start != MAP_FAILED)
        remove_range(start, bytes);
    if (start != MAP_FAILED && is_pool)
        start = track(start, bytes, access);
    unlock_pools(&section, start == MAP_FAILED);
    return start;
}
ALIAS(mmap64, mmap);

EXPORT int munmap(void *address, size_t length) {
    if (!overlaps_pool(address, length))
        return NEXT(munmap)(address, length);
    struct section section;
    lock_pools(&section);
    struct pool *pool = pool_overlapping(address, length);
    bool splits =
        pool && (pool->start != address || pool->end != (char *)address + whole_pages(length));
    int result = splits && !has_spare_places() ? -1 : NEXT(munmap)(address, length);
    if (result == 0)
        remove_range(address, whole_pages(length));
    unlock_pools(&section, result != 0);
    return result;
}

EXPORT void *mremap(void *old, size_t old_length, size_t length, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    void *wanted = flags & MREMAP_FIXED ? va_arg(arguments, void *) : NULL;
    va_end(arguments);
    if (!overlaps_pool(old, 1) && !(wanted && overlaps_pool(wanted, length)))
        return NEXT(mremap)(old, old_length, length, flags, wanted);
    struct section section;
    lock_pools(&section);
    struct pool *pool = pool_overlapping(old, 1);
    int access = pool ? pool->access : 0;
    protect_pools(); /* mremap takes one mapping, not many islands. */
    void *start =
        has_spare_places() ? NEXT(mremap)(old, old_length, length, flags, wanted) : MAP_FAILED;
    if (start != MAP_FAILED) {
        enum { KEEPS_OLD = 4 /* MREMAP_DONTUNMAP */ };
        remove_range(old, flags & KEEPS_OLD ? 0 : whole_pages(old_length));
        remove_range(start, whole_pages(length));
        if (pool)
            start = track(start, whole_pages(length), access);
    }
    unlock_pools(&section, start == MAP_FAILED);
    return start;
}

/* A pool's pages never become writable here, not even for a moment. */
static int change_access(char *start, char *end, int access) {
    split_at(start);
    split_at(end);
    while (start < end) {
        struct pool *pool = pool_overlapping(start, 1);
        char *stop = pool ? pool->end : end;
        FOR_EACH_POOL(later)
            if (later->end && later->start > start && later->start < stop)
                stop = later->start;
        if (NEXT(mprotect)(start, stop - start, pool ? closed_access(access) : access) != 0)
            return -1;
        if (pool)
            pool->access = access;
        start = stop;
    }
    return 0;
}

/* Parts that mprotect has cut apart would otherwise use up the table. */
static void join_parts(void) {
    FOR_EACH_POOL(pool)
        for (struct pool *next; pool->end && (next = pool_overlapping(pool->end, 1));) {
            if (next->shadow != pool->shadow + (pool->end - pool->start) ||
                next->access != pool->access || next->error != pool->error)
                break;
            pool->unit = next->unit > pool->unit ? next->unit : pool->unit;
            pool->end = next->end;
            next->end = NULL;
        }
}

EXPORT int mprotect(void *address, size_t length, int access) {
    if (!overlaps_pool(address, length) || (uintptr_t)address % PAGE_BYTES)
        return NEXT(mprotect)(address, length, access);
    struct section section;
    lock_pools(&section);
    char *end = (char *)address + whole_pages(length);
    int result = has_spare_places() ? change_access(address, end, access) : -1;
    join_parts();
    unlock_pools(&section, result != 0);
    return result;
}

static bool defer_msync(const char *start, size_t bytes) {
    for (const char *end = start + bytes; start < end;) {
        const struct pool *pool = pool_overlapping(start, 1);
        if (!pool || !is_writable(pool))
            return false;
        start = pool->end;
    }
    /* A save clears the flag before it syncs, so a flag that is still set covers this call. */
    if (process->pools_owed && may_defer())
        return true;
    struct section section;
    lock_process(&section);
    bool deferred = may_defer();
    if (deferred)
        defer(&process->pools_owed);
    unlock_process(&section);
    return deferred;
}

EXPORT int msync(void *address, size_t length, int flags) {
    pthread_testcancel();
    if (!process || !(flags & MS_SYNC) || (uintptr_t)address % PAGE_BYTES)
        return NEXT(msync)(address, length, flags);
    if (flags == MS_SYNC && defer_msync(address, length)) {
        count_sync(false);
        return 0;
    }
    int error = barrier();
    int result = finish_real_sync(error, NEXT(msync)(address, length, flags));
    const struct pool *pool = pool_overlapping(address, length);
    return pool && pool->error ? fail_with(pool->error) : result;
}
