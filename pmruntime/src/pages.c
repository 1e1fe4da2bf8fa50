/* A page store's layout, creation and recovery. */
#include "pages.h"

#include "barrier.h"

#include <stdlib.h>

#define NO_SLOT UINT32_MAX

enum {
    MAX_PAGE_SIZE = 1 << 20,
    DEFAULT_LANES = 61, /* a prime, so that threads which stride through the pages rarely meet */
    MEDIA_BLOCK = 256,  /* Optane's unit of writing */
};

static size_t slot_count(const pmr_pages *pages) {
    return pages->config.page_count + pages->config.lanes;
}

static size_t slots_offset(const pmr_pages *pages) {
    return round_up((1 + slot_count(pages)) * PMR_LINE + pages->config.lanes * microlog_size(pages),
                    MEDIA_BLOCK);
}

/* Returns the region's size, or 0. */
static size_t configure(pmr_pages *pages, pmr_pages_config config) {
    if (config.page_size == 0 || config.page_size % PMR_LINE || config.page_size > MAX_PAGE_SIZE ||
        config.page_count == 0 || config.page_count > INT32_MAX)
        return 0;
    config.lanes = min_size(config.lanes ? config.lanes : DEFAULT_LANES, config.page_count);
    pages->config = config;
    pages->lines = config.page_size / PMR_LINE;
    pages->bitmap_size = round_up(bitmap_words(pages) * WORD, PMR_LINE);
    size_t size = slots_offset(pages) + slot_count(pages) * config.page_size;
    return size <= SIZE_LIMIT ? size : 0;
}

size_t pmr_pages_region_size(const pmr_pages_config *config) {
    pmr_pages pages;
    return config ? configure(&pages, *config) : 0;
}

static pmr_status attach(pmr_pages *pages) {
    pages->tags = region_body(&pages->region);
    pages->microlog_area = tag_of(pages, slot_count(pages));
    pages->slots = pages->region.start + slots_offset(pages);
    pages->threshold = pages->region.pool->is_pm ? pages->lines * 28 / 256 : 0;

    pages->placements = malloc(pages->config.page_count * sizeof *pages->placements);
    pages->lanes = aligned_alloc(PMR_LINE, pages->config.lanes * sizeof *pages->lanes);
    if (!pages->placements || !pages->lanes)
        return PMR_ERR_NO_MEMORY;
    for (size_t page = 0; page < pages->config.page_count; page++)
        pages->placements[page] = (struct placement){NO_SLOT, 0};
    for (size_t lane = 0; lane < pages->config.lanes; lane++)
        pages->lanes[lane] = (struct lane){PTHREAD_MUTEX_INITIALIZER, NO_SLOT};
    return PMR_OK;
}

static pmr_status place_slot(pmr_pages *pages, uint32_t slot) {
    struct lane *lane = lane_of(pages, slot);
    uint64_t tag = load_word(tag_of(pages, slot));
    uint32_t unused = slot;
    if (tag) {
        size_t page = unseal(tag) >> VERSION_BITS;
        if (!is_sealed(tag) || page >= pages->config.page_count || lane_of(pages, page) != lane)
            return PMR_ERR_DAMAGED;
        struct placement *known = &pages->placements[page];
        struct placement found = {slot, tag & LOW_BITS(VERSION_BITS)};
        if (known->slot == NO_SLOT || found.version == next_version(known->version)) {
            unused = known->slot;
            *known = found;
        } else if (known->version != next_version(found.version)) {
            return PMR_ERR_DAMAGED;
        }
    }
    if (unused == NO_SLOT)
        return PMR_OK;
    /* A second spare in a lane means that one of its pages has no slot. */
    if (lane->spare != NO_SLOT)
        return PMR_ERR_DAMAGED;
    lane->spare = unused;
    return PMR_OK;
}

/* Only a lane's first spare has no tag, and only until the lane's first copy. Any other zero is a
 * lost tag, and the stale copy of its page would pass for the current one. */
static pmr_status check_spare(pmr_pages *pages, size_t page) {
    bool never_copied = load_word(tag_of(pages, lane_of(pages, page)->spare)) == 0;
    return never_copied && load_word(tag_of(pages, page)) != slot_tag(page, 0) ? PMR_ERR_DAMAGED
                                                                               : PMR_OK;
}

static const uint64_t *logged_bitmap(const char *log) { return (const uint64_t *)(log + PMR_LINE); }

static pmr_status check_microlog(const pmr_pages *pages, const char *log) {
    uint64_t word = load_word(log);
    bool sound = word == 0 || (is_sealed(word) && unseal(word) < pages->config.page_count &&
                               microlog_of(pages, unseal(word)) == log &&
                               bitmap_fits(pages, logged_bitmap(log)));
    return sound ? PMR_OK : PMR_ERR_DAMAGED;
}

static pmr_status recover(pmr_pages *pages) {
    for (size_t slot = 0; slot < slot_count(pages); slot++)
        TRY(place_slot(pages, slot));
    for (size_t page = 0; page < pages->config.page_count; page++)
        TRY(check_spare(pages, page));
    /* A process that died before its barrier leaves writes that are visible but not durable. */
    for (size_t lane = 0; lane < pages->config.lanes; lane++) {
        TRY(check_microlog(pages, microlog_of(pages, lane)));
        flush_lines(microlog_of(pages, lane), WORD);
    }
    flush_lines(pages->tags, slot_count(pages) * PMR_LINE);
    TRY(barrier(pages->region.pool, FLUSHED, pages->tags, pages->slots - pages->tags));

    for (size_t lane = 0; lane < pages->config.lanes; lane++) {
        const char *log = microlog_of(pages, lane);
        if (load_word(log))
            TRY(pmri_pages_apply(pages, unseal(load_word(log)), NULL, logged_bitmap(log)));
    }
    return PMR_OK;
}

static pmr_status create(pmr_pages *pages, pmr_pool *pool, size_t offset,
                         const pmr_pages_config *config) {
    if (!config)
        return PMR_ERR_ARGUMENT;
    TRY(pmri_region_begin(&pages->region, pool, offset, configure(pages, *config)));
    TRY(attach(pages));
    uint64_t *stored = pages->region.descriptor.parameters;
    stored[0] = config->page_size, stored[1] = config->page_count, stored[2] = pages->config.lanes;

    for (size_t page = 0; page < config->page_count; page++) {
        stream_lone_word(tag_of(pages, page), slot_tag(page, 0));
        pages->placements[page].slot = page;
    }
    for (size_t slot = config->page_count; slot < slot_count(pages); slot++)
        lane_of(pages, slot)->spare = slot;
    return pmri_region_commit(&pages->region, PAGES_MAGIC);
}

static pmr_status load(pmr_pages *pages, pmr_pool *pool, size_t offset) {
    TRY(pmri_region_open(&pages->region, pool, offset, PAGES_MAGIC));
    const uint64_t *stored = pages->region.descriptor.parameters;
    if (configure(pages, (pmr_pages_config){stored[0], stored[1], stored[2]}) !=
        pages->region.descriptor.size)
        return PMR_ERR_DAMAGED;
    TRY(attach(pages));
    return recover(pages);
}

static pmr_status allocate(pmr_pages **pages) {
    if (!pages)
        return PMR_ERR_ARGUMENT;
    return (*pages = calloc(1, sizeof **pages)) ? PMR_OK : PMR_ERR_NO_MEMORY;
}

static pmr_status keep_if_ok(pmr_status status, pmr_pages **pages) {
    if (status != PMR_OK) {
        pmr_pages_close(*pages);
        *pages = NULL;
    }
    return status;
}

pmr_status pmr_pages_create(pmr_pool *pool, size_t offset, const pmr_pages_config *config,
                            pmr_pages **pages) {
    TRY(allocate(pages));
    return keep_if_ok(create(*pages, pool, offset, config), pages);
}

pmr_status pmr_pages_open(pmr_pool *pool, size_t offset, pmr_pages **pages) {
    TRY(allocate(pages));
    return keep_if_ok(load(*pages, pool, offset), pages);
}

void pmr_pages_close(pmr_pages *pages) {
    if (!pages)
        return;
    pmri_region_release(&pages->region);
    free(pages->placements);
    free(pages->lanes);
    free(pages);
}

pmr_pages_config pmr_pages_get_config(const pmr_pages *pages) { return pages->config; }
