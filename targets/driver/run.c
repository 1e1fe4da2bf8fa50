/* Carrying out operations: one by one with an answer each, or against the clock. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "driver.h"

enum { SHELL_KEYS = 10000 };

static struct kv_pair scanned[LONGEST_SCAN];

static uint64_t inserts_in(struct script script) {
    uint64_t count = 0;
    for (size_t i = 0; i < script.count; i++)
        count += script.operations[i].action == INSERT;
    return count;
}

static struct kv *open_index(const char *path, uint64_t keys, struct pool *pool) {
    const char *error = pool_open(path, kv_pool_bytes(keys), pool);
    struct kv *kv = error ? NULL : kv_open(*pool, &error);
    if (!kv)
        quit(BAD_INPUT, "%s: %s", path, error);
    return kv;
}

static void put(struct kv *kv, uint64_t key, uint64_t value) {
    if (!kv_put(kv, key, value))
        quit(BAD_INPUT, "the pool is full: make a larger one with --keys");
}

static void answer(struct kv *kv, struct operation operation) {
    uint64_t value;
    if (operation.action == INSERT) {
        put(kv, operation.key, operation.argument);
        printf("ok");
    } else if (operation.action == REMOVE) {
        printf(kv_remove(kv, operation.key) ? "ok" : "missing");
    } else if (operation.action == SCAN) {
        size_t count = kv_scan(kv, operation.key, operation.argument, scanned);
        for (size_t i = 0; i < count; i++)
            printf("%s%" PRIu64 "=%" PRIu64, i ? " " : "", scanned[i].key, scanned[i].value);
    } else if (kv_get(kv, operation.key, &value)) {
        printf("%" PRIu64, value);
    } else {
        printf("missing");
    }
    /* The line is the acknowledgement that check_image counts, so it cannot wait in a buffer. */
    if (putchar('\n') == EOF || fflush(stdout) != 0)
        quit(BAD_INPUT, "cannot write the answers");
}

void run_script(const char *pool_path, const char *script_path, uint64_t keys) {
    struct script script = read_text_script(script_path);
    struct pool pool;
    struct kv *kv = open_index(pool_path, keys ? keys : inserts_in(script), &pool);
    for (size_t i = 0; i < script.count; i++)
        answer(kv, script.operations[i]);
    kv_close(kv);
    pool_close(pool);
}

void run_shell(const char *pool_path, uint64_t keys) {
    struct pool pool;
    struct kv *kv = open_index(pool_path, keys ? keys : SHELL_KEYS, &pool);
    struct operation operation;
    for (size_t number = 0; read_operation(stdin, "standard input", &number, &operation);)
        answer(kv, operation);
    kv_close(kv);
    pool_close(pool);
}

/* Returns a digest of all that was read, by which runs are compared. */
static uint64_t perform(struct kv *kv, struct script script) {
    uint64_t digest = 0;
    for (size_t i = 0; i < script.count; i++) {
        const struct operation *operation = &script.operations[i];
        uint64_t seen = 0;
        switch (operation->action) {
        case READ:
            kv_get(kv, operation->key, &seen);
            break;
        case READ_MODIFY_WRITE:
            kv_get(kv, operation->key, &seen);
            put(kv, operation->key, seen + operation->argument);
            break;
        case SCAN:
            for (size_t n = kv_scan(kv, operation->key, operation->argument, scanned); n-- > 0;)
                seen += (scanned[n].key ^ scanned[n].value) * (n + 1);
            break;
        case REMOVE:
            seen = kv_remove(kv, operation->key);
            break;
        default:
            put(kv, operation->key, operation->argument);
        }
        digest = digest * 33 + seen;
    }
    return digest;
}

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void time_scripts(const char *pool_path, char **script_paths, int count, uint64_t keys) {
    struct script *scripts = allocate(count, sizeof *scripts);
    uint64_t inserts = 0;
    for (int i = 0; i < count; i++) {
        scripts[i] = map_binary_script(script_paths[i]);
        inserts += inserts_in(scripts[i]);
    }
    struct pool pool;
    struct kv *kv = open_index(pool_path, keys ? keys : inserts, &pool);
    pool_prefault(pool);
    for (int i = 0; i < count; i++) {
        double start = now(CLOCK_MONOTONIC), cpu_start = now(CLOCK_THREAD_CPUTIME_ID);
        uint64_t digest = perform(kv, scripts[i]);
        double cpu_seconds = now(CLOCK_THREAD_CPUTIME_ID) - cpu_start;
        printf("%.9f %.9f %016" PRIx64 "\n", now(CLOCK_MONOTONIC) - start, cpu_seconds, digest);
    }
    kv_close(kv);
    pool_close(pool);
    free(scripts);
}
