/* Save-window pools: the programming model of persistent memory, on DRAM and an ordinary file.
 *
 * The unsaved bytes never exceed the window, which is what backup power can write out. A store is
 * therefore durable as soon as it is made, provided that a power failure comes with a notice:
 * pmr_window_power_fail(), or SIGPWR. Such a pool works with every other function of pmruntime.
 *
 * The first such pool installs handlers for SIGSEGV and SIGPWR, which pass on to the earlier ones.
 * Threads that write to the pool must not block SIGSEGV, and system calls cannot write to it. */
#ifndef PMRUNTIME_WINDOW_H
#define PMRUNTIME_WINDOW_H

#include <pmruntime/pool.h>
#include <stdint.h>

/* The smallest window for a pool that does not fit in it. */
#define PMR_WINDOW_MINIMUM (128 * 1024)

#ifdef __cplusplus
extern "C" {
#endif

typedef enum pmr_window_mode {
    /* Written pages are saved in the background, and a writer waits while the window is full. */
    PMR_WINDOW_TRANSPARENT,
    /* Sealed ranges are saved in the background, and others only if they crowd the window. */
    PMR_WINDOW_USER_DIRECTED,
    /* The whole pool fits the window, so nothing is tracked. */
    PMR_WINDOW_STATIC
} pmr_window_mode;

typedef struct pmr_window_config {
    pmr_window_mode mode;
    size_t window_size;
    /* Open a file that is a mix of older and newer pages, and not return PMR_ERR_UNSAVED. */
    bool salvage;
    /* Optional. Called, on a thread of the library's, for each failed save that no call returns.
     * It may call pmr_window_get_stats() and nothing else of pmruntime, nor write to the pool. */
    void (*on_error)(pmr_status status, void *context);
    void *context;
} pmr_window_config;

typedef struct pmr_window_stats {
    size_t unsaved, peak_unsaved; /* the bytes that a final save would write */
    uint64_t written;             /* the bytes written and synced so far */
    uint64_t faults, waits;       /* stores that trapped, and those of them that had to wait */
    pmr_status error;             /* the result of the last save */
} pmr_window_stats;

/* Like pmr_pool_create() and pmr_pool_open(), whose files these are too. PMR_ERR_SIZE if the window
 * is too small. pmr_pool_close() saves the pool. Thread-safe. */
PMR_API pmr_status pmr_window_create(const char *path, const char *layout, size_t size,
                                     const pmr_window_config *config, pmr_pool **pool);
PMR_API pmr_status pmr_window_open(const char *path, const char *layout,
                                   const pmr_window_config *config, pmr_pool **pool);

/* Says that the range will not be written again. It is only a hint: writing there anyway is safe,
 * and any pool but a user-directed one ignores it. Thread-safe. */
PMR_API pmr_status pmr_window_seal(pmr_pool *pool, const void *address, size_t length);

/* Saves everything, as of one moment. Writers wait meanwhile. After a failure, nothing counts as
 * saved and the call may be repeated. Thread-safe. */
PMR_API pmr_status pmr_window_save(pmr_pool *pool);

/* The power-fail notice: stops the writers for good, then saves. From then on a store to the pool
 * never returns, and calls that would write return PMR_ERR_POWER_FAILED. Thread-safe, but not for a
 * signal handler: raise SIGPWR there. */
PMR_API pmr_status pmr_window_power_fail(pmr_pool *pool);

/* Thread-safe. */
PMR_API pmr_status pmr_window_get_stats(const pmr_pool *pool, pmr_window_stats *stats);

#ifdef __cplusplus
}
#endif

#endif
