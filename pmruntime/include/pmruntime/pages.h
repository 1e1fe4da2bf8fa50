/* Page stores, for a buffer manager. After a crash each page is wholly as its last finished write
 * left it, or wholly as the write that was under way would have. */
#ifndef PMRUNTIME_PAGES_H
#define PMRUNTIME_PAGES_H

#include <pmruntime/pool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pmr_pages pmr_pages;

typedef struct pmr_pages_config {
    size_t page_size;  /* a multiple of PMR_LINE, up to 1 MiB */
    size_t page_count; /* below 2^31 */
    /* Pages whose numbers differ modulo `lanes` are written in parallel. A lane costs the room of
     * two pages. 0 means 61; there are never more lanes than pages. */
    size_t lanes;
} pmr_pages_config;

typedef enum pmr_pages_method {
    PMR_PAGES_HYBRID,  /* the micro log up to the threshold, pmr_pages_write() above it */
    PMR_PAGES_COW,     /* two barriers; writes the whole page to a spare slot */
    PMR_PAGES_MICROLOG /* four barriers; writes each dirty line twice */
} pmr_pages_method;

/* The size of the region that such a store takes; 0 if `config` is not valid. Thread-safe. */
PMR_API size_t pmr_pages_region_size(const pmr_pages_config *config);

/* Creates a store of zeroed pages, atomically. PMR_ERR_EXISTS unless the region's first 8 bytes are
 * zero. Thread-safe. */
PMR_API pmr_status pmr_pages_create(pmr_pool *pool, size_t offset, const pmr_pages_config *config,
                                    pmr_pages **pages);

/* Opens a store and recovers it. PMR_ERR_UNFORMATTED if no creation finished here. Thread-safe. */
PMR_API pmr_status pmr_pages_open(pmr_pool *pool, size_t offset, pmr_pages **pages);

/* Accepts NULL. No other call on the store may be running. */
PMR_API void pmr_pages_close(pmr_pages *pages);

/* What the store was created with. Thread-safe. */
PMR_API pmr_pages_config pmr_pages_get_config(const pmr_pages *pages);

/* Copies a page out. `size` must be the page size, here and below. Thread-safe. */
PMR_API pmr_status pmr_pages_read(pmr_pages *pages, size_t page, void *data, size_t size);

/* Replaces a whole page, by copy-on-write. Thread-safe. */
PMR_API pmr_status pmr_pages_write(pmr_pages *pages, size_t page, const void *data, size_t size);

/* Replaces line i of the page with line i of `data` wherever bit i % 64 of dirty[i / 64] is set.
 * For the hybrid, the other lines of `data` must be those of the stored page; the other methods do
 * not read them. Methods may be mixed freely. Thread-safe. */
PMR_API pmr_status pmr_pages_update(pmr_pages *pages, size_t page, const void *data, size_t size,
                                    const uint64_t *dirty, pmr_pages_method method);

/* The most dirty lines for which the hybrid takes the micro log. It is not stored: after opening
 * it is 28 lines in 256 on PM, as van Renen et al. measured, and 0 elsewhere. Thread-safe. */
PMR_API size_t pmr_pages_threshold(const pmr_pages *pages);

/* Thread-safe. */
PMR_API void pmr_pages_set_threshold(pmr_pages *pages, size_t lines);

/* Sets the threshold by timing a few hundred writes that leave the pages' contents as they are.
 * Thread-safe; other threads' writes count as the load to calibrate for. */
PMR_API pmr_status pmr_pages_calibrate(pmr_pages *pages);

#ifdef __cplusplus
}
#endif

#endif
