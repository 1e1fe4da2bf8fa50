/* A pool is a mapped file. Logs, page stores and cell arrays live in regions of it: ranges that
 * the caller chooses, whose offsets and sizes are multiples of PMR_LINE. */
#ifndef PMRUNTIME_POOL_H
#define PMRUNTIME_POOL_H

#include <pmruntime/persist.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pmr_pool pmr_pool;

enum {
    /* Map every page now, so that no operation waits for a page fault. */
    PMR_POOL_PREFAULT = 1,
    /* Use flushes and fences on a file that is not on DAX. For tests and benchmarks: such a pool
     * does not survive a power cut. PMR_ASSUME_PM=1 in the environment does the same. */
    PMR_POOL_ASSUME_PM = 2,
    /* Never change the file: recovery works on a private copy. Readers exclude only writers. */
    PMR_POOL_READ_ONLY = 4
};

/* Creates and opens a pool of `size` zero bytes. After a crash the file is either absent or whole.
 * `layout` names the application's format in at most 31 bytes; NULL means "". Thread-safe. */
PMR_API pmr_status pmr_pool_create(const char *path, const char *layout, size_t size,
                                   unsigned flags, pmr_pool **pool);

/* PMR_ERR_FOREIGN unless `layout` is NULL or the pool's own. PMR_ERR_LOCKED while any process,
 * this one included, has the pool open for writing. Thread-safe. */
PMR_API pmr_status pmr_pool_open(const char *path, const char *layout, unsigned flags,
                                 pmr_pool **pool);

/* PMR_ERR_LOCKED, and the pool stays open, while a region of it is open. With any other result the
 * pool is gone. Accepts NULL. No other call on the pool may be running. */
PMR_API pmr_status pmr_pool_close(pmr_pool *pool);

/* The pool's first byte, aligned to 4096. Thread-safe. */
PMR_API void *pmr_pool_data(const pmr_pool *pool);

/* The size that the pool was created with. Thread-safe. */
PMR_API size_t pmr_pool_size(const pmr_pool *pool);

/* Whether flushes and fences are what makes this pool durable. Thread-safe. */
PMR_API bool pmr_pool_is_pm(const pmr_pool *pool);

/* Makes the caller's own stores to a range of the pool durable. Thread-safe. */
PMR_API pmr_status pmr_pool_persist(pmr_pool *pool, const void *address, size_t length);

/* Atomically discards the region at `offset`, damaged or not, so that another can be created there.
 * PMR_ERR_LOCKED while it is open. Thread-safe. */
PMR_API pmr_status pmr_pool_erase(pmr_pool *pool, size_t offset);

#ifdef __cplusplus
}
#endif

#endif
