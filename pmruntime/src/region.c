#include "region.h"

#include "barrier.h"
#include "pages.h"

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

/* Whether the body holds no more than creation writes, so that creating it again loses nothing. */
static bool is_unused(const char *start, size_t size, const char *magic) {
    bool has_tags = strcmp(magic, PAGES_MAGIC) == 0;
    for (size_t line = 1; line < size / PMR_LINE; line++) {
        const char *bytes = start + line * PMR_LINE;
        size_t first_tag = has_tags && load_word(bytes) == slot_tag(line - 1, 0) ? WORD : 0;
        if (pmri_written_length(bytes, PMR_LINE) > first_tag)
            return false;
    }
    return true;
}

/* PMR_OK if the first word names a primitive. Otherwise, what the line is instead. */
static pmr_status identify(pmr_pool *pool, size_t offset) {
    static const char magics[][WORD] = {LOG_MAGIC, PAGES_MAGIC, CELLS_MAGIC};
    const char *start = pool->data + offset;
    uint64_t first = load_word(start);
    if (first == load_word(VACANT_MAGIC))
        return PMR_ERR_UNFORMATTED;
    struct descriptor mended;
    memcpy(&mended, start, PMR_LINE);
    mended.version = REGION_VERSION;
    for (size_t kind = 0; kind < sizeof magics / WORD; kind++) {
        if (first == load_word(magics[kind]))
            return PMR_OK;
        memcpy(mended.magic, magics[kind], WORD);
        /* Version 1.0 of the library left the magic zero until creation committed. */
        if (mended.checksum == descriptor_checksum(&mended) &&
            (first || check_range(pool, offset, mended.size) != PMR_OK ||
             !is_unused(start, mended.size, magics[kind])))
            return PMR_ERR_DAMAGED;
    }
    if (pmri_region_is_listed(pool, offset))
        return PMR_ERR_DAMAGED;
    return first ? PMR_ERR_FOREIGN : PMR_ERR_UNFORMATTED;
}

pmr_status pmri_region_begin(struct region *region, pmr_pool *pool, size_t offset, size_t size) {
    TRY(check_range(pool, offset, size));
    TRY(pool_writable(pool));
    TRY(claim(region, pool, offset, size));
    pmr_status found = identify(pool, offset);
    if (found != PMR_ERR_UNFORMATTED)
        return found == PMR_ERR_DAMAGED ? found : PMR_ERR_EXISTS;
    store_word(region->start, load_word(VACANT_MAGIC));
    pmri_region_unlist(pool, offset, size);
    pmri_wipe(region_body(region), size - PMR_LINE);
    return PMR_OK;
}

pmr_status pmri_region_commit(struct region *region, const char magic[8]) {
    struct descriptor *descriptor = &region->descriptor;
    memcpy(descriptor->magic, magic, WORD);
    descriptor->version = REGION_VERSION;
    descriptor->checksum = descriptor_checksum(descriptor);

    /* Plain stores to one line persist in order, so none of these can precede VACANT_MAGIC. */
    for (size_t at = WORD; at < PMR_LINE; at += WORD)
        store_word(region->start + at, load_word((const char *)descriptor + at));
    flush_lines(region->start, PMR_LINE);
    TRY(barrier(region->pool, STREAMED, region->start, descriptor->size));
    stream_word(region->start, load_word(magic));
    TRY(barrier(region->pool, STREAMED, region->start, WORD));
    pmri_region_list(region->pool, region->start - region->pool->data);
    return PMR_OK;
}

pmr_status pmri_region_open(struct region *region, pmr_pool *pool, size_t offset,
                            const char magic[8]) {
    TRY(check_range(pool, offset, PMR_LINE));
    struct descriptor *descriptor = memcpy(&region->descriptor, pool->data + offset, PMR_LINE);
    TRY(identify(pool, offset));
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
    _mm_stream_si64((long long *)region.start, (long long)load_word(VACANT_MAGIC));
    pmri_region_unlist(pool, offset, PMR_LINE);
    const char *first = pool->region_list ? (char *)pool->region_list : region.start;
    pmr_status status = barrier(pool, FLUSHED, first, region.start + WORD - first);
    pmri_region_release(&region);
    return status;
}
