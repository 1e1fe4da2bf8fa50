/* The ordinary kind of pool: the file itself, mapped. */
#include "pool.h"

#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096 };

static size_t file_size(const pmr_pool *pool) { return POOL_HEADER_SIZE + pool->size; }

static char *map_file(const pmr_pool *pool, int sharing) {
    return mmap(NULL, file_size(pool), PROT_READ | PROT_WRITE, sharing, pool->fd, 0);
}

static bool assumes_pm(const pmr_pool *pool) {
    const char *variable = secure_getenv("PMR_ASSUME_PM");
    return (pool->flags & PMR_POOL_ASSUME_PM) || (variable && strcmp(variable, "1") == 0);
}

static void prefault(const pmr_pool *pool) {
    /* Write faults would dirty all of a pool that msync has to write back. */
#ifdef MADV_POPULATE_WRITE
    int advice = pool->is_pm ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (madvise(pool->data, pool->size, advice) == 0)
        return;
#endif
    for (size_t offset = 0; offset < pool->size; offset += PAGE) {
        volatile char *byte = pool->data + offset;
        char value = *byte;
        if (pool->is_pm)
            *byte = value;
    }
}

static pmr_status map(pmr_pool *pool, const void *settings) {
    (void)settings;
    TRY(pmri_pool_file_check_mark(pool));
    char *file;
    if (pool->flags & PMR_POOL_READ_ONLY) {
        file = map_file(pool, MAP_PRIVATE | MAP_NORESERVE);
    } else if ((file = map_file(pool, MAP_SHARED_VALIDATE | MAP_SYNC)) != MAP_FAILED) {
        pool->is_pm = true;
    } else {
        pool->is_pm = assumes_pm(pool);
        /* Recovery must not build on pages that a dead writer left unsynced. */
        if (!pool->is_pm && fdatasync(pool->fd) != 0)
            return PMR_ERR_IO;
        file = map_file(pool, MAP_SHARED);
    }
    if (file == MAP_FAILED)
        return pmri_status_from_errno(errno);
    pool->data = file + POOL_HEADER_SIZE;
    pool->region_list = (uint64_t *)(file + POOL_LIST_OFFSET);
    if (pool->flags & PMR_POOL_PREFAULT)
        prefault(pool);
    return PMR_OK;
}

static pmr_status sync_pages(pmr_pool *pool, const void *address, size_t length) {
    (void)pool;
    size_t lead = (uintptr_t)address % PAGE;
    return msync((char *)address - lead, lead + length, MS_SYNC) == 0 ? PMR_OK : PMR_ERR_IO;
}

static pmr_status unmap(pmr_pool *pool) {
    return munmap(pool->data - POOL_HEADER_SIZE, file_size(pool)) == 0 ? PMR_OK : PMR_ERR_IO;
}

const struct pool_kind pmri_mapped_kind = {map, sync_pages, unmap};
