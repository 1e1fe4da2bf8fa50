/*
 * writers create POOL BYTES
 * writers run POOL WORKLOAD MODE WINDOW   acknowledges each write with its thread's digit; a byte
 *                                         on standard input is a power-fail notice
 * writers check POOL WORKLOAD COUNT...    looks for each thread's acknowledged writes
 *
 * WORKLOAD is `scatter`, or the number of a kind of log.
 */
#include "disk.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 3, LONGEST_ENTRY = 900 };

static pmr_pool *pool;
static pmr_log_config log_config;

static uint64_t mix(uint64_t number) {
    number = (number + 1) * 0x9e3779b97f4a7c15;
    return (number ^ number >> 31) * 0xbf58476d1ce4e5b9 >> 20;
}

/* Threads share pages but no word. Writes are by turns hot, sequential and random. */
static size_t word_for(size_t thread, size_t step) {
    size_t words = pmr_pool_size(pool) / sizeof(uint64_t) / THREADS;
    size_t choices[] = {mix(step) % 500, step * 7 % words, mix(step * THREADS + thread) % words};
    return choices[step % 3] * THREADS + thread;
}

static void *scatter(void *argument) {
    size_t thread = (size_t)argument;
    volatile uint64_t *words = pmr_pool_data(pool);
    for (size_t step = 0;; step++) {
        words[word_for(thread, step)] = step + 1;
        CHECK(write(1, &"012"[thread], 1) == 1);
    }
    return NULL;
}

static void check_scatter(char **counts) {
    uint64_t *words = pmr_pool_data(pool), *expected = calloc(pmr_pool_size(pool), 1);
    for (size_t thread = 0; thread < THREADS; thread++) {
        size_t done = atol(counts[thread]);
        done += words[word_for(thread, done)] == done + 1;
        for (size_t step = 0; step < done; step++)
            expected[word_for(thread, step)] = step + 1;
    }
    CHECK(memcmp(words, expected, pmr_pool_size(pool)) == 0);
    free(expected);
}

static size_t make_entry(size_t step, char *entry) {
    size_t length = mix(step) % LONGEST_ENTRY;
    memset(entry, (int)step, length);
    return length;
}

static void *append(void *unused) {
    pmr_log *log;
    char entry[LONGEST_ENTRY];
    OK(pmr_log_create(pool, 0, pmr_pool_size(pool), &log_config, &log));
    for (size_t step = 0; pmr_log_append(log, entry, make_entry(step, entry)) == PMR_OK; step++) {
        CHECK(write(1, "0", 1) == 1);
        OK(pmr_window_seal(pool, pmr_pool_data(pool), pmr_log_used(log)));
    }
    for (;;)
        pause();
    return unused;
}

static void check_log(size_t done) {
    pmr_log *log;
    char entry[LONGEST_ENTRY], expected[LONGEST_ENTRY];
    size_t cursor = 0, length, found = 0;
    OK(pmr_log_open(pool, 0, &log));
    while (pmr_log_next(log, &cursor, entry, sizeof entry, &length) == PMR_OK)
        CHECK(length == make_entry(found++, expected) && memcmp(entry, expected, length) == 0);
    CHECK(found == done || found == done + 1);
    pmr_log_close(log);
}

static void run(const char *path, bool scatters, pmr_window_config config) {
    OK(pmr_window_open(path, NULL, &config, &pool));
    pthread_t writer;
    for (size_t thread = 0; thread < (scatters ? THREADS : 1); thread++)
        CHECK(pthread_create(&writer, NULL, scatters ? scatter : append, (void *)thread) == 0);
    CHECK(getchar() != EOF);
    OK(pmr_window_power_fail(pool));
    pmr_window_stats stats;
    OK(pmr_window_get_stats(pool, &stats));
    CHECK(stats.unsaved == 0 && stats.peak_unsaved <= config.window_size);
    /* Time in which a writer that had not been stopped would acknowledge more. */
    usleep(10000);
    _exit(0);
}

int main(int argc, char **argv) {
    CHECK(argc >= 4);
    bool scatters = strcmp(argv[3], "scatter") == 0;
    log_config.kind = atoi(argv[3]);
    if (strcmp(argv[1], "run") == 0)
        run(argv[2], scatters,
            (pmr_window_config){.mode = atoi(argv[4]), .window_size = atol(argv[5])});
    if (strcmp(argv[1], "create") == 0) {
        OK(pmr_pool_create(argv[2], NULL, atol(argv[3]), 0, &pool));
        return pmr_pool_close(pool);
    }
    pmr_status status = pmr_pool_open(argv[2], NULL, PMR_POOL_READ_ONLY, &pool);
    if (status != PMR_OK)
        return fputs(pmr_status_name(status), stderr), 1;
    scatters ? check_scatter(argv + 4) : check_log(atol(argv[4]));
    return pmr_pool_close(pool);
}
