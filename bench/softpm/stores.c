#define _GNU_SOURCE
#include "stores.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver.h"

enum { CHANGE_HEADER = offsetof(struct change, bytes) };

static char (*table)[FIELDS][FIELD_BYTES];
static FILE *file_log;
static size_t left_to_load;
static pmr_pool *pool;
static pmr_log *pool_log;

static void check(pmr_status status, void *context) {
    (void)context;
    if (status != PMR_OK)
        quit(BAD_INPUT, "%s", pmr_status_message(status));
}

static void *create_pool(const struct plan *plan, pmr_window_mode mode, size_t size) {
    pmr_window_config config = {.mode = mode, .window_size = plan->window_size, .on_error = check};
    check(pmr_window_create(plan->path, "softpm", size, &config, &pool), NULL);
    return pmr_pool_data(pool);
}

static size_t length_of(const struct change *change) {
    return CHANGE_HEADER + change->count * FIELD_BYTES;
}

static void create_table(const struct plan *plan) {
    if (!(table = calloc(plan->records, sizeof *table)))
        quit(BAD_INPUT, "out of memory");
    /* Pools are loaded as they open, so the table takes its page faults now too. */
    explicit_bzero(table, plan->records * sizeof *table);
}

static void read_table(uint64_t record, char *bytes) { memcpy(bytes, table[record], RECORD_BYTES); }

static void write_table(const struct change *change) {
    memcpy(table[change->record][change->first], change->bytes, change->count * FIELD_BYTES);
}

/* A table in DRAM and a log in a file, whose blocks are reserved so that syncing is cheap. */

static pmr_pool *open_file_log(const struct plan *plan) {
    static char buffer[1 << 16];
    size_t size =
        plan->inserts * sizeof(struct change) + plan->updates * (CHANGE_HEADER + FIELD_BYTES);
    create_table(plan);
    if (!(file_log = fopen(plan->path, "wx")) ||
        (errno = posix_fallocate(fileno(file_log), 0, size)))
        err(BAD_INPUT, "%s", plan->path);
    left_to_load = plan->loaded;
    setvbuf(file_log, buffer, _IOFBF, sizeof buffer);
    return NULL;
}

static void sync_file_log(void) {
    if (fflush(file_log) != 0 || fdatasync(fileno(file_log)) != 0)
        err(BAD_INPUT, "cannot sync the log");
}

static void write_buffered(const struct change *change) {
    if (fwrite(change, length_of(change), 1, file_log) != 1)
        err(BAD_INPUT, "cannot write the log");
    write_table(change);
}

/* The load is synced once, since it is not compared and would take minutes. */
static void write_synced(const struct change *change) {
    write_buffered(change);
    if (left_to_load == 0 || --left_to_load == 0)
        sync_file_log();
}

static void *sync_each_second(void *unused) {
    while (sleep(1) == 0)
        sync_file_log();
    return unused;
}

static pmr_pool *open_lazy_file_log(const struct plan *plan) {
    pthread_t thread;
    open_file_log(plan);
    if ((errno = pthread_create(&thread, NULL, sync_each_second, NULL)))
        err(BAD_INPUT, "cannot start a thread");
    return NULL;
}

/* The same table, and a PopLog in a user-directed pool that is sealed behind its tail. */

static pmr_pool *open_pool_log(const struct plan *plan) {
    size_t size = pmr_log_region_size(NULL, plan->inserts + 1, sizeof(struct change)) +
                  pmr_log_region_size(NULL, plan->updates + 1, CHANGE_HEADER + FIELD_BYTES);
    create_table(plan);
    create_pool(plan, PMR_WINDOW_USER_DIRECTED, size);
    check(pmr_log_create(pool, 0, size, NULL, &pool_log), NULL);
    return pool;
}

static void write_sealed(const struct change *change) {
    check(pmr_log_append(pool_log, change, length_of(change)), NULL);
    check(pmr_window_seal(pool, pmr_pool_data(pool), pmr_log_used(pool_log)), NULL);
    write_table(change);
}

/* Everything in a transparent pool, with no log. As on PM, a write is atomic because the new value
 * goes to fresh space, and one store to the directory then commits it. */

static struct heap {
    _Atomic uint32_t used;
    _Atomic uint32_t directory[][FIELDS];
} * heap;
static char (*values)[FIELD_BYTES];

static pmr_pool *open_heap(const struct plan *plan) {
    size_t front = sizeof *heap + plan->records * sizeof *heap->directory;
    size_t count = 1 + plan->inserts * FIELDS + plan->updates;
    if (count > UINT32_MAX)
        quit(BAD_INPUT, "the run writes more than 2^32 fields");
    heap = create_pool(plan, PMR_WINDOW_TRANSPARENT, front + count * FIELD_BYTES);
    values = (void *)((char *)heap + front);
    return pool;
}

static void read_heap(uint64_t record, char *bytes) {
    for (size_t field = 0; field < FIELDS; field++)
        memcpy(bytes + field * FIELD_BYTES, values[heap->directory[record][field]], FIELD_BYTES);
}

static void write_heap(const struct change *change) {
    uint32_t fresh = heap->used + 1;
    memcpy(values[fresh], change->bytes, change->count * FIELD_BYTES);
    atomic_store_explicit(&heap->used, fresh + change->count - 1, memory_order_release);
    for (uint32_t i = 0; i < change->count; i++)
        atomic_store_explicit(&heap->directory[change->record][change->first + i], fresh + i,
                              memory_order_release);
}

/* The table itself in a transparent pool. Its writes are scattered, which is the worst case. */

static pmr_pool *open_in_place(const struct plan *plan) {
    table = create_pool(plan, PMR_WINDOW_TRANSPARENT, plan->records * sizeof *table);
    return pool;
}

const struct store stores[] = {
    {"sync-each-write", open_file_log, read_table, write_synced},
    {"sync-each-second", open_lazy_file_log, read_table, write_buffered},
    {"user-directed", open_pool_log, read_table, write_sealed},
    {"transparent", open_heap, read_heap, write_heap},
    {"in-place", open_in_place, read_table, write_table},
    {NULL, NULL, NULL, NULL},
};
