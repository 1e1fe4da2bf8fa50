#include "barrier.h"

#include <stdlib.h>
#include <unistd.h>

static pmr_status check_request(const char *path, unsigned flags, pmr_pool **pool) {
    const unsigned known = PMR_POOL_PREFAULT | PMR_POOL_ASSUME_PM | PMR_POOL_READ_ONLY;
    if (pool)
        *pool = NULL;
    if (!path || !pool || (flags & ~known))
        return PMR_ERR_ARGUMENT;
    pmr_cpu cpu;
    return pmr_cpu_get(&cpu);
}

pmr_status pmri_pool_open(const char *path, const char *layout, unsigned flags,
                          const struct pool_kind *kind, const void *settings, pmr_pool **result) {
    TRY(check_request(path, flags, result));
    pmr_pool *pool = malloc(sizeof *pool);
    if (!pool)
        return PMR_ERR_NO_MEMORY;
    *pool = (pmr_pool){.refusal = flags & PMR_POOL_READ_ONLY ? PMR_ERR_READ_ONLY : PMR_OK,
                       .flags = flags,
                       .kind = kind,
                       .regions_lock = PTHREAD_MUTEX_INITIALIZER};
    pmr_status status = pmri_pool_file_open(pool, path, layout);
    if (status == PMR_OK && (status = kind->map(pool, settings)) != PMR_OK)
        close(pool->fd);
    if (status == PMR_OK)
        *result = pool;
    else
        free(pool);
    return status;
}

pmr_status pmri_pool_create(const char *path, const char *layout, size_t size, unsigned flags,
                            const struct pool_kind *kind, const void *settings, pmr_pool **pool) {
    TRY(check_request(path, flags, pool));
    if (flags & PMR_POOL_READ_ONLY)
        return PMR_ERR_ARGUMENT;
    TRY(pmri_pool_file_create(path, layout, size));
    return pmri_pool_open(path, layout, flags, kind, settings, pool);
}

pmr_status pmr_pool_create(const char *path, const char *layout, size_t size, unsigned flags,
                           pmr_pool **pool) {
    return pmri_pool_create(path, layout, size, flags, &pmri_mapped_kind, NULL, pool);
}

pmr_status pmr_pool_open(const char *path, const char *layout, unsigned flags, pmr_pool **pool) {
    return pmri_pool_open(path, layout, flags, &pmri_mapped_kind, NULL, pool);
}

pmr_status pmr_pool_close(pmr_pool *pool) {
    if (!pool)
        return PMR_OK;
    if (pool->regions)
        return PMR_ERR_LOCKED;
    pmr_status status = pool->kind->unmap(pool);
    close(pool->fd);
    free(pool);
    return status;
}

void *pmr_pool_data(const pmr_pool *pool) { return pool->data; }

size_t pmr_pool_size(const pmr_pool *pool) { return pool->size; }

bool pmr_pool_is_pm(const pmr_pool *pool) { return pool->is_pm; }

pmr_status pmr_pool_persist(pmr_pool *pool, const void *address, size_t length) {
    if (!pool)
        return PMR_ERR_ARGUMENT;
    size_t offset = (uintptr_t)address - (uintptr_t)pool->data;
    if (offset > pool->size || length > pool->size - offset)
        return PMR_ERR_ARGUMENT;
    TRY(pool_writable(pool));
    return barrier(pool, STORED, address, length);
}

pmr_status pmri_pool_sync(pmr_pool *pool, const void *address, size_t length) {
    if (pool->flags & PMR_POOL_READ_ONLY)
        return PMR_OK;
    /* Linux reports a failed write-back once and then forgets the page, so a retry would lie. */
    TRY(pool_writable(pool));
    pmr_status status = pool->kind->sync(pool, address, length);
    if (status != PMR_OK)
        pool->refusal = status;
    return status;
}
