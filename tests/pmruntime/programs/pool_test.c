#include "testing.h"

#include "words.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* These replace the C library's functions, to observe them and to make them fail. */
static int msyncs, msync_error;
static char *synced_start, *synced_end;
static bool die_in_fsync, no_unnamed_files, on_dax;

int msync(void *address, size_t length, int flags) {
    msyncs++, synced_start = address, synced_end = synced_start + length;
    return msync_error ? (errno = msync_error, -1) : syscall(SYS_msync, address, length, flags);
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    if (on_dax)
        flags = flags == (MAP_SHARED_VALIDATE | MAP_SYNC) ? MAP_SHARED : 0;
    return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}

int fsync(int fd) { return die_in_fsync ? raise(SIGKILL) : syscall(SYS_fsync, fd); }

int openat(int folder, const char *path, int flags, ...) {
    if (no_unnamed_files && (flags & O_TMPFILE) == O_TMPFILE)
        return errno = EOPNOTSUPP, -1;
    return syscall(SYS_openat, folder, path, flags, 0666);
}

static int files_here(void) {
    int count = -2;
    DIR *folder = opendir(".");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void overwrite(size_t offset, const void *bytes, size_t length) {
    int fd = open("pool", O_WRONLY | O_CREAT, 0600);
    EXPECT(pwrite(fd, bytes, length, offset) == (ssize_t)length && close(fd) == 0);
}

CASE(data_survives_reopening) {
    pmr_pool *pool = fresh_pool(10000);
    char *data = pmr_pool_data(pool);
    EXPECT((uintptr_t)data % 4096 == 0 && pmr_pool_is_pm(pool));
    EXPECT_BARRIERS(1, pmr_pool_persist(pool, strcpy(data + 9995, "last"), 5));
    FAILS(PMR_ERR_ARGUMENT, pmr_pool_persist(pool, data + 9995, 6));
    FAILS(PMR_ERR_ARGUMENT, pmr_pool_persist(pool, data - 1, 1));
    OK(pmr_pool_close(pool));
    OK(pmr_pool_open("pool", "test", PMR_POOL_PREFAULT, &pool));
    EXPECT(pmr_pool_size(pool) == 10000 && !strcmp((char *)pmr_pool_data(pool) + 9995, "last"));
    OK(pmr_pool_close(pool));
    EXPECT(msyncs == 0);
}

CASE(prefaulting_leaves_no_faults) {
    pmr_pool *pool;
    OK(pmr_pool_create("pool", NULL, 1000 * 4096, PMR_POOL_PREFAULT | PMR_POOL_ASSUME_PM, &pool));
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    for (int page = 0; page < 1000; page++)
        ((volatile char *)pmr_pool_data(pool))[page * 4096] = 1;
    getrusage(RUSAGE_SELF, &after);
    /* The sanitizer's shadow memory takes a fault for every eight pages. */
    EXPECT(after.ru_minflt - before.ru_minflt < 250);
    OK(pmr_pool_close(pool));
}

CASE(an_ordinary_file_is_synced_and_a_failure_is_final) {
    pmr_pool *pool;
    pmr_log *log;
    OK(pmr_pool_create("pool", NULL, 16384, 0, &pool));
    EXPECT(!pmr_pool_is_pm(pool));
    OK(pmr_log_create(pool, 0, 16384, NULL, &log));
    char *entries = (char *)pmr_pool_data(pool) + 2 * PMR_LINE, payload[5000] = {1};
    msyncs = 0;
    OK(pmr_log_append(log, payload, sizeof payload));
    EXPECT(msyncs == 1 && synced_start <= entries && synced_end >= entries + pmr_log_used(log));

    msync_error = EIO;
    FAILS(PMR_ERR_IO, pmr_log_append(log, "a", 1));
    msync_error = 0;
    FAILS(PMR_ERR_IO, pmr_log_append(log, "b", 1));
    FAILS(PMR_ERR_IO, pmr_log_truncate(log));
    pmr_log_close(log);
    OK(pmr_pool_close(pool));
    OK(pmr_pool_open("pool", NULL, 0, &pool));
    OK(pmr_log_open(pool, 0, &log));
    OK(pmr_log_append(log, "c", 1));
    pmr_log_close(log);
    OK(pmr_pool_close(pool));
}

CASE(a_granted_map_sync_replaces_msync) {
    pmr_pool *pool;
    on_dax = true;
    OK(pmr_pool_create("pool", NULL, 4096, 0, &pool));
    on_dax = false;
    OK(pmr_pool_persist(pool, pmr_pool_data(pool), 4096));
    EXPECT(pmr_pool_is_pm(pool) && msyncs == 0);
    OK(pmr_pool_close(pool));
}

CASE(a_second_writer_is_locked_out) {
    pmr_pool *pool = fresh_pool(4096), *other, *third;
    FAILS(PMR_ERR_LOCKED, pmr_pool_open("pool", NULL, 0, &other));
    FAILS(PMR_ERR_LOCKED, pmr_pool_open("pool", NULL, PMR_POOL_READ_ONLY, &other));
    OK(pmr_pool_close(pool));
    OK(pmr_pool_open("pool", NULL, PMR_POOL_READ_ONLY, &pool));
    OK(pmr_pool_open("pool", NULL, PMR_POOL_READ_ONLY, &other));
    FAILS(PMR_ERR_LOCKED, pmr_pool_open("pool", NULL, 0, &third));
    FAILS(PMR_ERR_READ_ONLY, pmr_pool_erase(pool, 0));
    OK(pmr_pool_close(pool));
    OK(pmr_pool_close(other));
}

CASE(regions_do_not_overlap) {
    pmr_pool *pool = fresh_pool(4096);
    pmr_log *log, *other;
    pmr_cells *cells;
    FAILS(PMR_ERR_UNFORMATTED, pmr_log_open(pool, 1024, &log));
    OK(pmr_log_create(pool, 1024, 1024, NULL, &log));
    FAILS(PMR_ERR_LOCKED, pmr_log_open(pool, 1024, &other));
    FAILS(PMR_ERR_LOCKED, pmr_log_create(pool, 0, 1088, NULL, &other));
    FAILS(PMR_ERR_LOCKED, pmr_pool_erase(pool, 1024));
    FAILS(PMR_ERR_LOCKED, pmr_pool_close(pool));
    FAILS(PMR_ERR_SIZE, pmr_log_create(pool, 2048, 4096, NULL, &other));
    FAILS(PMR_ERR_ARGUMENT, pmr_log_create(pool, 8, 512, NULL, &other));
    pmr_log_close(log);
    FAILS(PMR_ERR_EXISTS, pmr_log_create(pool, 1024, 1024, NULL, &log));
    FAILS(PMR_ERR_FOREIGN, pmr_cells_open(pool, 1024, &cells));
    OK(pmr_pool_erase(pool, 1024));
    OK(pmr_log_create(pool, 1024, 1024, NULL, &log));
    pmr_log_close(log);
    OK(pmr_pool_close(pool));
}

static pmr_status open_or_create(pmr_pool *pool, int primitive, bool creates) {
    pmr_log *log = NULL;
    pmr_pages *pages = NULL;
    pmr_cells *cells = NULL;
    pmr_pages_config pages_config = {64, 2, 1};
    pmr_cells_config cells_config = {PMR_CELLS_COW, 8, 2, 0};
    pmr_status status;
    if (primitive == 0)
        status = creates ? pmr_log_create(pool, 0, 1024, NULL, &log) : pmr_log_open(pool, 0, &log);
    else if (primitive == 1)
        status = creates ? pmr_pages_create(pool, 0, &pages_config, &pages)
                         : pmr_pages_open(pool, 0, &pages);
    else
        status = creates ? pmr_cells_create(pool, 0, &cells_config, &cells)
                         : pmr_cells_open(pool, 0, &cells);
    pmr_log_close(log), pmr_pages_close(pages), pmr_cells_close(cells);
    return status;
}

static void expect_damaged_and_untouched(pmr_pool *pool, int primitive) {
    char before[8192], *file = (char *)pmr_pool_data(pool) - 4096;
    memcpy(before, file, sizeof before);
    FAILS(PMR_ERR_DAMAGED, open_or_create(pool, primitive, false));
    FAILS(PMR_ERR_DAMAGED, open_or_create(pool, primitive, true));
    EXPECT(memcmp(before, file, sizeof before) == 0);
}

CASE(a_damaged_region_does_not_pass_for_a_new_one) {
    for (int primitive = 0; primitive < 3; primitive++) {
        pmr_pool *pool = fresh_pool(4096);
        for (size_t length = 1; length <= 4096; length *= 8) {
            OK(open_or_create(pool, primitive, true));
            memset(pmr_pool_data(pool), 0, length);
            expect_damaged_and_untouched(pool, primitive);
            OK(pmr_pool_erase(pool, 0));
            FAILS(PMR_ERR_UNFORMATTED, open_or_create(pool, primitive, false));
        }
        /* Once erased, the range is the program's own again. */
        memset(pmr_pool_data(pool), 0, 4096);
        FAILS(PMR_ERR_UNFORMATTED, open_or_create(pool, primitive, false));
        OK(pmr_pool_close(pool));
    }
}

CASE(an_unlisted_region_with_a_zero_magic_is_new_only_while_unused) {
    for (int primitive = 0; primitive < 3; primitive++) {
        pmr_pool *pool = fresh_pool(4096);
        char *data = pmr_pool_data(pool);
        OK(open_or_create(pool, primitive, true));
        /* As version 1.0 left a creation that a crash cut short. */
        memset(data - 4096 + 128, 0, 4096 - 128 + WORD);
        FAILS(PMR_ERR_UNFORMATTED, open_or_create(pool, primitive, false));
        data[2 * PMR_LINE + WORD] = 1;
        expect_damaged_and_untouched(pool, primitive);
        OK(pmr_pool_close(pool));
    }
}

CASE(a_zeroed_tag_does_not_bring_an_old_page_back) {
    for (int writes = 2; writes <= 3; writes++) {
        pmr_pool *pool = fresh_pool(4096);
        pmr_pages *pages;
        OK(pmr_pages_create(pool, 0, &(pmr_pages_config){64, 1, 1}, &pages));
        for (int count = 0; count < writes; count++)
            OK(pmr_pages_write(pages, 0, (char[64]){count + 1}, 64));
        pmr_pages_close(pages);
        memset((char *)pmr_pool_data(pool) + (1 + writes % 2) * PMR_LINE, 0, WORD);
        FAILS(PMR_ERR_DAMAGED, pmr_pages_open(pool, 0, &pages));
        OK(pmr_pool_close(pool));
    }
}

CASE(bad_files_get_named_errors) {
    pmr_pool *pool;
    FAILS(PMR_ERR_NOT_FOUND, pmr_pool_open("pool", NULL, 0, &pool));
    FAILS(PMR_ERR_NOT_FOUND, pmr_pool_create("no/pool", NULL, 64, 0, &pool));
    FAILS(PMR_ERR_FOREIGN, pmr_pool_open(".", NULL, 0, &pool));
    EXPECT(mkfifo("pipe", 0600) == 0);
    FAILS(PMR_ERR_FOREIGN, pmr_pool_open("pipe", NULL, PMR_POOL_READ_ONLY, &pool));
    FAILS(PMR_ERR_SIZE, pmr_pool_create("pool", NULL, 0, 0, &pool));
    FAILS(PMR_ERR_SIZE, pmr_pool_create("pool", NULL, SIZE_MAX, 0, &pool));
    FAILS(PMR_ERR_ARGUMENT, pmr_pool_create("pool", NULL, 64, 1 << 20, &pool));
    overwrite(0, "text", 4);
    FAILS(PMR_ERR_FOREIGN, pmr_pool_open("pool", NULL, 0, &pool));
    FAILS(PMR_ERR_EXISTS, pmr_pool_create("pool", NULL, 64, 0, &pool));

    OK(pmr_pool_close(fresh_pool(4096)));
    FAILS(PMR_ERR_FOREIGN, pmr_pool_open("pool", "another", 0, &pool));
    overwrite(0, &(uint64_t){0}, WORD);
    FAILS(PMR_ERR_DAMAGED, pmr_pool_open("pool", NULL, 0, &pool));
    overwrite(0, "PMRPOOL", WORD);
    EXPECT(truncate("pool", 5000) == 0);
    FAILS(PMR_ERR_SIZE, pmr_pool_open("pool", NULL, 0, &pool));
    char newer[56] = "PMRPOOL\0\2";
    overwrite(0, newer, sizeof newer);
    FAILS(PMR_ERR_DAMAGED, pmr_pool_open("pool", NULL, 0, &pool));
    overwrite(sizeof newer, &(uint64_t){checksum(newer, sizeof newer)}, WORD);
    FAILS(PMR_ERR_VERSION, pmr_pool_open("pool", NULL, 0, &pool));
    EXPECT(pool == NULL && strcmp(pmr_status_name(PMR_ERR_VERSION), "PMR_ERR_VERSION") == 0);
}

CASE(creation_is_all_or_nothing) {
    pmr_pool *pool;
    int status;
    if (fork() == 0) {
        die_in_fsync = true;
        _exit(pmr_pool_create("pool", NULL, 4096, 0, &pool));
    }
    EXPECT(wait(&status) > 0 && WIFSIGNALED(status) && access("pool", F_OK) != 0);

    signal(SIGXFSZ, SIG_IGN);
    EXPECT(setrlimit(RLIMIT_FSIZE, &(struct rlimit){65536, 65536}) == 0);
    int before = files_here();
    for (int named = 0; named < 2; named++) {
        no_unnamed_files = named;
        FAILS(PMR_ERR_NO_SPACE, pmr_pool_create("large", NULL, 1 << 20, 0, &pool));
        OK(pmr_pool_close(fresh_pool(4096)));
        EXPECT(files_here() == before + 1);
    }
}

static void copy_at_every_alignment(void) {
    _Alignas(PMR_LINE) char source[400], actual[400], expected[400];
    fill_random(source, sizeof source, &(uint64_t){1});
    for (size_t offset = 0; offset < 72; offset += offset < 9 ? 1 : 7) {
        for (size_t length = 0; length < 300; length++) {
            memset(actual, 0xee, sizeof actual);
            memcpy((char *)memcpy(expected, actual, sizeof actual) + offset, source + 3, length);
            pmr_copy_persist(actual + offset, source + 3, length);
            EXPECT(memcmp(actual, expected, sizeof actual) == 0);
        }
    }
}

CASE(copies_are_exact) { with_each_cpu(copy_at_every_alignment); }
