#include "region.h"

#include "barrier.h"

enum { REGION_VERSION = 1 };
_Static_assert(sizeof(struct descriptor) == PMR_LINE, "the descriptor is one line");

static uint64_t descriptor_checksum(const struct descriptor *descriptor) {
    return checksum(descriptor, offsetof(struct descriptor, checksum));
}

static pmr_status check_range(const pmr_pool *pool, size_t offset, size_t size) {
    if (!pool || offset % PMR_LINE)
        return PMR_ERR_ARGUMENT;
    if (size == 0 || size % PMR_LINE || offset > pool->size || size > pool->size - offset)
        return PMR_ERR_SIZE;
    return PMR_OK;
}

/* Two handles on the same bytes would be two writers. */
static pmr_status claim(struct region *region, pmr_pool *pool, size_t offset, size_t size) {
    char *start = pool->data + offset;
    pthread_mutex_lock(&pool->regions_lock);
    const struct region *other = pool->regions;
    while (other &&
           (start + size <= other->start || other->start + other->descriptor.size <= start))
        other = other->next;
    if (!other) {
        region->pool = pool;
        region->start = start;
        region->descriptor.size = size;
        region->next = pool->regions;
        pool->regions = region;
    }
    pthread_mutex_unlock(&pool->regions_lock);
    return other ? PMR_ERR_LOCKED : PMR_OK;
}

void pmri_region_release(struct region *region) {
    pmr_pool *pool = region->pool;
    if (!pool)
        return;
    pthread_mutex_lock(&pool->regions_lock);
    struct region **link = &pool->regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    pthread_mutex_unlock(&pool->regions_lock);
    region->pool = NULL;
}

pmr_status pmri_region_begin(struct region *region, pmr_pool *pool, size_t offset, size_t size) {
    TRY(check_range(pool, offset, size));
    TRY(pool_writable(pool));
    TRY(claim(region, pool, offset, size));
    if (load_word(region->start) != 0)
        return PMR_ERR_EXISTS;
    pmri_wipe(region->start, size);
    return PMR_OK;
}

pmr_status pmri_region_commit(struct region *region, const char magic[8]) {
    struct descriptor *descriptor = &region->descriptor;
    memcpy(descriptor->magic, magic, WORD);
    descriptor->version = REGION_VERSION;
    descriptor->checksum = descriptor_checksum(descriptor);

    stream_bytes(region->start + WORD, (const char *)descriptor + WORD, PMR_LINE - WORD);
    TRY(barrier(region->pool, STREAMED, region->start, descriptor->size));
    stream_word(region->start, load_word(magic));
    return barrier(region->pool, STREAMED, region->start, WORD);
}

pmr_status pmri_region_open(struct region *region, pmr_pool *pool, size_t offset,
                            const char magic[8]) {
    TRY(check_range(pool, offset, PMR_LINE));
    struct descriptor *descriptor = memcpy(&region->descriptor, pool->data + offset, PMR_LINE);
    if (load_word(descriptor->magic) == 0)
        return PMR_ERR_UNFORMATTED;
    if (memcmp(descriptor->magic, magic, WORD) != 0)
        return PMR_ERR_FOREIGN;
    if (descriptor->checksum != descriptor_checksum(descriptor))
        return PMR_ERR_DAMAGED;
    if (descriptor->version > REGION_VERSION)
        return PMR_ERR_VERSION;
    if (check_range(pool, offset, descriptor->size) != PMR_OK)
        return PMR_ERR_DAMAGED;
    /* Its creator may have died before the last barrier. Recovery's own barrier waits for this. */
    flush_lines(pool->data + offset, PMR_LINE);
    return claim(region, pool, offset, descriptor->size);
}

pmr_status pmr_pool_erase(pmr_pool *pool, size_t offset) {
    struct region region = {0};
    TRY(check_range(pool, offset, PMR_LINE));
    TRY(pool_writable(pool));
    TRY(claim(&region, pool, offset, PMR_LINE));
    pmri_wipe(region.start, WORD);
    pmr_status status = barrier(pool, FLUSHED, region.start, WORD);
    pmri_region_release(&region);
    return status;
}
