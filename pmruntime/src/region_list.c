/* The list of regions, in the pool's header. A descriptor that a bad sector has zeroed looks like
 * one that was never written, and only a record kept elsewhere can tell the two apart.
 *
 * An offset is listed only after its region is durable, so nothing here needs a barrier of its own:
 * an entry that a crash loses costs this one check. So does a list that is full. */
#include "region.h"

#include "stream.h"

enum { LIST_ENTRIES = (POOL_HEADER_SIZE - POOL_LIST_OFFSET) / WORD };

/* Changes the first entry that holds `old`, if there is one. */
static void replace(pmr_pool *pool, uint64_t old, uint64_t new) {
    for (size_t index = 0; index < LIST_ENTRIES; index++) {
        uint64_t *entry = &pool->region_list[index];
        if (*entry == old) {
            store_word(entry, new);
            flush_lines(entry, WORD);
            return;
        }
    }
}

bool pmri_region_is_listed(pmr_pool *pool, size_t offset) {
    bool found = false;
    pthread_mutex_lock(&pool->regions_lock);
    for (size_t index = 0; pool->region_list && index < LIST_ENTRIES; index++)
        found |= pool->region_list[index] == seal(offset);
    pthread_mutex_unlock(&pool->regions_lock);
    return found;
}

void pmri_region_list(pmr_pool *pool, size_t offset) {
    pthread_mutex_lock(&pool->regions_lock);
    if (pool->region_list)
        replace(pool, 0, seal(offset));
    pthread_mutex_unlock(&pool->regions_lock);
}

void pmri_region_unlist(pmr_pool *pool, size_t offset, size_t size) {
    pthread_mutex_lock(&pool->regions_lock);
    for (size_t index = 0; pool->region_list && index < LIST_ENTRIES; index++) {
        uint64_t entry = pool->region_list[index];
        if (entry && unseal(entry) - offset < size)
            replace(pool, entry, 0);
    }
    pthread_mutex_unlock(&pool->regions_lock);
}
