/* cases NAME POOL: one behaviour of save-window pools. POOL holds SIZE zeros, as does $DISK. */
#define _GNU_SOURCE
#include "disk.h"

#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { PAGE = 4096, SIZE = 4 << 20, WINDOW = 256 << 10 };

#define AWAIT(condition)                                                                           \
    for (int tries = 0; !(condition); usleep(200))                                                 \
    CHECK(++tries < 150000)

static const char *path;
static pmr_pool *pool;
static char *data;
static _Atomic pmr_status reported;

static void report(pmr_status status, void *context) { *(_Atomic pmr_status *)context = status; }

static void open_pool(pmr_window_mode mode, size_t window) {
    pmr_window_config config = {mode, window, false, report, &reported};
    OK(pmr_window_open(path, NULL, &config, &pool));
    data = pmr_pool_data(pool);
}

static pmr_window_stats stats(void) {
    pmr_window_stats stats;
    OK(pmr_window_get_stats(pool, &stats));
    return stats;
}

static void *fill(void *unused) {
    memset(data, 7, SIZE);
    return unused;
}

static void check_disk_matches(void) {
    char *saved = malloc(SIZE);
    FILE *disk = fopen(getenv("DISK"), "r");
    CHECK(fseek(disk, PAGE, SEEK_SET) == 0 && fread(saved, SIZE, 1, disk) == 1);
    CHECK(memcmp(saved, data, SIZE) == 0);
    fclose(disk);
    free(saved);
}

static void writer_waits_for_room(void) {
    open_pool(PMR_WINDOW_TRANSPARENT, WINDOW);
    disk_stalled = true;
    pthread_t writer;
    pthread_create(&writer, NULL, fill, NULL);
    AWAIT(stats().waits > 0);
    size_t changed = 0;
    for (size_t i = 0; i < SIZE; i++)
        changed += data[i] != 0;
    CHECK(changed > WINDOW / 2 && changed <= WINDOW && stats().written == 0);
    disk_stalled = false;
    pthread_join(writer, NULL);
    OK(pmr_window_save(pool));
    check_disk_matches();
}

static void fail_in_background(atomic_int *call, int error, pmr_status expected) {
    open_pool(PMR_WINDOW_TRANSPARENT, WINDOW);
    *call = error;
    pthread_t writer;
    pthread_create(&writer, NULL, fill, NULL);
    AWAIT(reported && stats().waits > 0);
    CHECK(reported == expected && stats().error == expected && stats().written == 0);
    CHECK(stats().unsaved > WINDOW / 2 && stats().unsaved <= WINDOW);
    CHECK(pmr_pool_persist(pool, data, 1) == PMR_ERR_IO);
    CHECK(pmr_window_save(pool) == expected);
    *call = 0;
    pthread_join(writer, NULL);
    OK(pmr_window_save(pool));
    CHECK(stats().error == PMR_OK && stats().unsaved == 0);
    check_disk_matches();
}

static void full_disk(void) { fail_in_background(&disk_write_error, ENOSPC, PMR_ERR_NO_SPACE); }

static void failed_sync(void) { fail_in_background(&disk_sync_error, EIO, PMR_ERR_IO); }

/* The mark is already on the disk, so the failure hits the data itself. */
static void failed_final_save_can_be_repeated(void) {
    open_pool(PMR_WINDOW_USER_DIRECTED, SIZE);
    fill(NULL);
    OK(pmr_window_seal(pool, data, PAGE));
    AWAIT(stats().unsaved == SIZE - PAGE);
    disk_sync_error = EIO;
    CHECK(pmr_window_power_fail(pool) == PMR_ERR_IO && stats().unsaved == SIZE - PAGE);
    disk_sync_error = 0;
    OK(pmr_window_power_fail(pool));
    check_disk_matches();
}

static void failed_close_is_reported(void) {
    open_pool(PMR_WINDOW_STATIC, SIZE);
    disk_write_error = ENOSPC;
    CHECK(pmr_pool_close(pool) == PMR_ERR_NO_SPACE);
    pool = NULL;
}

static void only_sealed_pages_are_saved(void) {
    open_pool(PMR_WINDOW_USER_DIRECTED, SIZE);
    fill(NULL);
    /* Pieces smaller than a page add up; the ragged first and last pages stay. */
    for (size_t offset = 100; offset < 10 * PAGE; offset += 100)
        OK(pmr_window_seal(pool, data + offset, 100));
    AWAIT(stats().unsaved == SIZE - 9 * PAGE);
    CHECK(stats().written == 9 * PAGE + sizeof(uint64_t));
    data[5 * PAGE] = 8;
    CHECK(stats().unsaved == SIZE - 8 * PAGE);
    OK(pmr_window_save(pool));
    check_disk_matches();
}

static void sequential_writes_rarely_fault(void) {
    open_pool(PMR_WINDOW_TRANSPARENT, SIZE);
    for (size_t offset = 0; offset < SIZE; offset += PAGE)
        ((volatile char *)data)[offset] = 1;
    CHECK(stats().faults <= 24 && stats().written == 0);
}

static void static_pool_never_faults(void) {
    open_pool(PMR_WINDOW_STATIC, SIZE);
    fill(NULL);
    OK(pmr_window_save(pool));
    CHECK(getcwd(data, SIZE) && stats().faults == 0);
    OK(pmr_window_save(pool));
    check_disk_matches();
}

static void calls_refuse_after_the_notice(void) {
    pmr_log *log;
    open_pool(PMR_WINDOW_TRANSPARENT, WINDOW);
    OK(pmr_log_create(pool, 0, SIZE, NULL, &log));
    OK(pmr_log_append(log, "a", 1));
    OK(pmr_window_power_fail(pool));
    CHECK(pmr_log_append(log, "b", 1) == PMR_ERR_POWER_FAILED);
    pmr_log_close(log);
    check_disk_matches();
}

static void mixed_file_needs_salvage(void) {
    open_pool(PMR_WINDOW_TRANSPARENT, WINDOW);
    fill(NULL);
    pmr_pool *copy;
    pmr_window_config config = {.window_size = WINDOW};
    CHECK(pmr_window_open(getenv("DISK"), NULL, &config, &copy) == PMR_ERR_UNSAVED);
    config.salvage = true;
    OK(pmr_window_open(getenv("DISK"), NULL, &config, &copy));
    CHECK(*(char *)pmr_pool_data(copy) == 7);
    OK(pmr_pool_close(copy));
    OK(pmr_pool_open(getenv("DISK"), NULL, 0, &copy));
    OK(pmr_pool_close(copy));
}

static sigjmp_buf after_fault;
static atomic_bool saved_before_handler;

static void jump_back(int number) { siglongjmp(after_fault, number); }

static void note_notice(int number) { saved_before_handler = number && stats().unsaved == 0; }

static void earlier_handlers_still_run(void) {
    signal(SIGSEGV, jump_back);
    signal(SIGPWR, note_notice);
    open_pool(PMR_WINDOW_TRANSPARENT, WINDOW);
    volatile char *foreign = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (sigsetjmp(after_fault, 1) == 0)
        CHECK((*foreign = 1) == 0);
    fill(NULL);
    raise(SIGPWR);
    AWAIT(saved_before_handler);
    check_disk_matches();
}

static int death_of_child(int number) {
    int status;
    if (fork() == 0) {
        pmr_pool *own;
        OK(pmr_window_open(getenv("DISK"), NULL, &(pmr_window_config){.window_size = SIZE}, &own));
        number == SIGSEGV ? (void)(*(volatile char *)data = 1) : (void)raise(number);
        sleep(60);
        _exit(0);
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status));
    return WTERMSIG(status);
}

static void signals_still_kill_a_child(void) {
    signal(SIGSEGV, SIG_DFL);
    open_pool(PMR_WINDOW_TRANSPARENT, WINDOW);
    CHECK(death_of_child(SIGSEGV) == SIGSEGV && death_of_child(SIGPWR) == SIGPWR);
}

static void bad_requests_are_refused(void) {
    pmr_window_config small = {.window_size = PMR_WINDOW_MINIMUM - 1};
    pmr_window_config too_large = {.mode = PMR_WINDOW_STATIC, .window_size = SIZE - 1};
    CHECK(pmr_window_open(path, NULL, &small, &pool) == PMR_ERR_SIZE);
    CHECK(pmr_window_open(path, NULL, &too_large, &pool) == PMR_ERR_SIZE);
    CHECK(pmr_window_open(path, NULL, NULL, &pool) == PMR_ERR_ARGUMENT);
    CHECK(pmr_window_create("new", NULL, SIZE, &small, &pool) == PMR_ERR_SIZE && access("new", 0));
    OK(pmr_pool_open(path, NULL, 0, &pool));
    CHECK(pmr_window_power_fail(pool) == PMR_ERR_ARGUMENT);
    OK(pmr_pool_close(pool));
    open_pool(PMR_WINDOW_USER_DIRECTED, WINDOW);
    CHECK(pmr_window_seal(pool, data + 1, SIZE) == PMR_ERR_ARGUMENT);
    pmr_pool *second;
    CHECK(pmr_pool_open(path, NULL, 0, &second) == PMR_ERR_LOCKED);
}

#define CASE(name)                                                                                 \
    { #name, name }
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(writer_waits_for_room),
    CASE(full_disk),
    CASE(failed_sync),
    CASE(failed_final_save_can_be_repeated),
    CASE(failed_close_is_reported),
    CASE(only_sealed_pages_are_saved),
    CASE(sequential_writes_rarely_fault),
    CASE(static_pool_never_faults),
    CASE(calls_refuse_after_the_notice),
    CASE(mixed_file_needs_salvage),
    CASE(earlier_handlers_still_run),
    CASE(signals_still_kill_a_child),
    CASE(bad_requests_are_refused),
};

int main(int argc, char **argv) {
    CHECK(argc == 3);
    path = argv[2];
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(cases[i].name, argv[1]) == 0) {
            cases[i].run();
            return pmr_pool_close(pool);
        }
    }
    return 2;
}
