/* Timing the primitives. Each command makes its own file, and prints one line of figures. */
#pragma once

#include "common.h"

#include <errno.h>
#include <time.h>

static inline double read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static inline double now_ns(void) { return read_clock(CLOCK_MONOTONIC); }

/* For one thread that never waits: it leaves out the time that other programs take. */
static inline double busy_ns(void) { return read_clock(CLOCK_PROCESS_CPUTIME_ID); }

static inline void require(bool done, const char *what) {
    if (!done)
        fail(what, strerror(errno));
}

static inline size_t number(const char *word) { return strtoull(word, NULL, 10); }

/* Aligned to a page, and already faulted in. */
void *allocate(size_t size);

pmr_pool *new_pool(const char *path, size_t size);

/* Makes a file with room for `count` entries of `length` bytes, and returns how to append one.
 * `method` is one of those in appenders.c, or a pmruntime log such as poplog-padded. */
typedef void append_function(const void *entry, size_t length, size_t index);
append_function *open_appender(char *method, const char *path, size_t length, size_t count);

void measure_append(const char *path, char **arguments);
void measure_latency(const char *path, char **arguments);
void measure_pages(const char *path, char **arguments);
void measure_cells(const char *path, char **arguments);
