/*
 * softpm-store STORE PATH WINDOW_BYTES FILE...
 *
 * Runs files of YCSB operations, whose keys count from 1, on a new store. For each it prints the
 * seconds, a digest of all that was read, the bytes that the pool saved and the writers' waits.
 */
#define _GNU_SOURCE
#include <err.h>
#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "driver.h"
#include "stores.h"

const bool kv_ordered = false;

void quit(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    verrx(status, format, arguments);
}

static uint64_t read_record(const struct store *store, const struct operation *operation) {
    char bytes[RECORD_BYTES];
    uint64_t sample;
    store->read(operation->key - 1, bytes);
    memcpy(&sample, bytes + operation->argument % FIELDS * FIELD_BYTES, sizeof sample);
    return sample;
}

/* YCSB's defaults: a read takes every field, and an update writes one. */
static uint64_t perform(const struct store *store, struct script script) {
    static struct change change;
    uint64_t digest = 0;
    for (size_t i = 0; i < script.count; i++) {
        const struct operation *operation = &script.operations[i];
        if (operation->action == READ || operation->action == READ_MODIFY_WRITE)
            digest = digest * 33 + read_record(store, operation);
        if (operation->action == READ)
            continue;
        change.record = operation->key - 1;
        change.first = operation->action == INSERT ? 0 : operation->argument % FIELDS;
        change.count = operation->action == INSERT ? FIELDS : 1;
        for (size_t field = 0; field < change.count; field++)
            memcpy(change.bytes + field * FIELD_BYTES, &operation->argument, sizeof(uint64_t));
        store->write(&change);
    }
    return digest;
}

static void add_to_plan(struct plan *plan, struct script script) {
    for (size_t i = 0; i < script.count; i++) {
        const struct operation *operation = &script.operations[i];
        plan->inserts += operation->action == INSERT;
        plan->updates += operation->action != INSERT && operation->action != READ;
        if (operation->key > plan->records)
            plan->records = operation->key;
    }
}

/* Cores differ in speed from moment to moment. Threads that already run keep all of them. */
static void stay_on_first_core(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0)
        return;
    for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > 1; core--)
        CPU_CLR(core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
}

int main(int argc, char **argv) {
    const struct store *store = stores;
    while (argc > 4 && store->name && strcmp(store->name, argv[1]) != 0)
        store++;
    uint64_t window_size;
    if (argc <= 4 || !store->name || !parse_number(argv[3], &window_size))
        quit(BAD_INPUT, "usage: softpm-store STORE PATH WINDOW_BYTES FILE...");
    struct plan plan = {.path = argv[2], .window_size = window_size};
    struct script scripts[argc];
    for (int i = 4; i < argc; i++)
        add_to_plan(&plan, scripts[i] = map_binary_script(argv[i]));
    plan.loaded = scripts[4].count;

    pmr_pool *pool = store->open(&plan);
    stay_on_first_core();
    pmr_window_stats before = {0}, after = {0};
    for (int i = 4; i < argc; i++, before = after) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        uint64_t digest = perform(store, scripts[i]);
        clock_gettime(CLOCK_MONOTONIC, &end);
        double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9;
        if (pool)
            pmr_window_get_stats(pool, &after);
        printf("%.9f %016" PRIx64 " %" PRIu64 " %" PRIu64 "\n", seconds, digest,
               after.written - before.written, after.waits - before.waits);
    }
    return 0;
}
