/* The inside of a pool, and the seam at which a new kind of pool plugs in. */
#pragma once

#include <stdint.h>

#include "status.h"

#include <pmruntime/pool.h>
#include <pthread.h>
#include <stdatomic.h>

/* The data follows the header in the file. */
#define POOL_HEADER_SIZE 4096

/* A word after the header's line. It holds "UNSAVED" while a save-window pool is partly saved. */
#define POOL_MARK_OFFSET PMR_LINE
#define POOL_MIXED_MARK 0x44455641534e55

/* The rest of the header lists the regions that have been created. */
#define POOL_LIST_OFFSET (2 * PMR_LINE)

/* How a pool's bytes are mapped and made durable. */
struct pool_kind {
    /* Given `fd` (locked, its header checked), `size` and `flags`: sets `data`, aligned to 4096,
     * and `is_pm` or `state` if it needs them. On failure it leaves nothing to undo. */
    pmr_status (*map)(pmr_pool *pool, const void *settings);
    /* Unless `is_pm`, each barrier fences and then calls this, from any thread, with a range that
     * covers the stores that it waits for. An error is final for the pool. */
    pmr_status (*sync)(pmr_pool *pool, const void *address, size_t length);
    pmr_status (*unmap)(pmr_pool *pool);
};

struct pmr_pool {
    char *data;
    size_t size;
    bool is_pm;
    /* What a write returns at once: PMR_OK, PMR_ERR_READ_ONLY or the first error from `sync`. */
    _Atomic pmr_status refusal;
    int fd;
    unsigned flags;
    const struct pool_kind *kind;
    void *state; /* the kind's own */
    pthread_mutex_t regions_lock;
    struct region *regions; /* the open ones */
    uint64_t *region_list;  /* null unless the kind maps the file's header */
};

/* The file itself, mapped: with MAP_SYNC where that works, and otherwise with msync. */
extern const struct pool_kind pmri_mapped_kind;

/* Makes the file, failure-atomically, without opening it. */
pmr_status pmri_pool_file_create(const char *path, const char *layout, size_t size);

/* Opens, locks and checks the file, and sets `fd` and `size`. */
pmr_status pmri_pool_file_open(pmr_pool *pool, const char *path, const char *layout);

/* PMR_ERR_UNSAVED if the file bears POOL_MIXED_MARK. */
pmr_status pmri_pool_file_check_mark(const pmr_pool *pool);

/* pmr_pool_open() and pmr_pool_create() for any kind. `settings` goes to its `map`. */
pmr_status pmri_pool_open(const char *path, const char *layout, unsigned flags,
                          const struct pool_kind *kind, const void *settings, pmr_pool **pool);
pmr_status pmri_pool_create(const char *path, const char *layout, size_t size, unsigned flags,
                            const struct pool_kind *kind, const void *settings, pmr_pool **pool);

/* Calls the kind's `sync`, and remembers a failure. */
pmr_status pmri_pool_sync(pmr_pool *pool, const void *address, size_t length);

static inline pmr_status pool_writable(const pmr_pool *pool) {
    return atomic_load_explicit(&pool->refusal, memory_order_relaxed);
}
