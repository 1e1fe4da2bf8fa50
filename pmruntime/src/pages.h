/* The inside of a page store: a tag line for each slot, a micro log for each lane, then the slots.
 *
 * Page p and slot s belong to lanes p % lanes and s % lanes. A lane has one slot more than it has
 * pages. That spare holds the previous version of the page last copied, so a stale version is
 * always exactly one behind, and version numbers can wrap. */
#pragma once

#include "region.h"
#include "words.h"

#include <pmruntime/pages.h>

struct lane {
    _Alignas(PMR_LINE) pthread_mutex_t lock; /* guards the lane's pages, spare and micro log */
    uint32_t spare;
};

struct placement {
    uint32_t slot, version;
};

struct pmr_pages {
    struct region region;
    pmr_pages_config config;
    size_t lines;       /* in a page */
    size_t bitmap_size; /* in a micro log, padded to lines */
    char *tags, *microlog_area, *slots;
    struct placement *placements; /* by page */
    struct lane *lanes;
    _Atomic size_t threshold;
};

/* A slot's tag seals the page number and its version. In one word they need no fence between. */
enum { VERSION_BITS = 20 };

static inline uint32_t next_version(uint32_t version) {
    return (version + 1) & LOW_BITS(VERSION_BITS);
}

static inline uint64_t slot_tag(size_t page, uint32_t version) {
    return seal(page << VERSION_BITS | version);
}

static inline char *tag_of(const pmr_pages *pages, size_t slot) {
    return pages->tags + slot * PMR_LINE;
}

static inline char *slot_data(const pmr_pages *pages, size_t slot) {
    return pages->slots + slot * pages->config.page_size;
}

static inline char *page_data(const pmr_pages *pages, size_t page) {
    return slot_data(pages, pages->placements[page].slot);
}

static inline struct lane *lane_of(const pmr_pages *pages, size_t page) {
    return &pages->lanes[page % pages->config.lanes];
}

/* A micro log is a line that seals the page number while the log is valid, the bitmap of dirty
 * lines, and those lines in order. */
static inline size_t microlog_size(const pmr_pages *pages) {
    return PMR_LINE + pages->bitmap_size + pages->config.page_size;
}

static inline char *microlog_of(const pmr_pages *pages, size_t page) {
    return pages->microlog_area + page % pages->config.lanes * microlog_size(pages);
}

static inline size_t bitmap_words(const pmr_pages *pages) { return (pages->lines + 63) / 64; }

static inline bool bitmap_fits(const pmr_pages *pages, const uint64_t *dirty) {
    return pages->lines % 64 == 0 || dirty[pages->lines / 64] >> pages->lines % 64 == 0;
}

/* The caller of these three holds the page's lane. A NULL `dirty` means every line. */
pmr_status pmri_pages_copy(pmr_pages *pages, size_t page, const char *data, const uint64_t *dirty);
pmr_status pmri_pages_log(pmr_pages *pages, size_t page, const char *data, const uint64_t *dirty);

/* Applies the page's valid micro log, from the log itself if `data` is NULL, and retires it. */
pmr_status pmri_pages_apply(pmr_pages *pages, size_t page, const char *data, const uint64_t *dirty);
