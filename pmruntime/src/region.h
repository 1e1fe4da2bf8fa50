/* A region is the part of a pool that one primitive owns. Its first line describes it. */
#pragma once

#include "pool.h"

#include <stdint.h>

#define LOG_MAGIC "PMR_LOG"
#define PAGES_MAGIC "PMRPAGE"
#define CELLS_MAGIC "PMRCELL"
/* A region that was erased, or is being created. Damage often leaves zeros, but never this. */
#define VACANT_MAGIC "PMRNONE"

enum { REGION_PARAMETERS = 4 };

struct descriptor {
    char magic[8]; /* names the primitive; VACANT_MAGIC until creation commits */
    uint64_t version;
    uint64_t size;                          /* of the region, with this line */
    uint64_t parameters[REGION_PARAMETERS]; /* the primitive's own */
    uint64_t checksum;
};

struct region {
    pmr_pool *pool; /* NULL unless claimed */
    char *start;
    struct descriptor descriptor;
    struct region *next;
};

/* Claims an unformatted range and zeroes it. The caller fills in `descriptor.parameters`, streams
 * what else a new region needs, and commits. */
pmr_status pmri_region_begin(struct region *region, pmr_pool *pool, size_t offset, size_t size);
pmr_status pmri_region_commit(struct region *region, const char magic[8]);

/* Checks the descriptor, and claims the range that it gives. */
pmr_status pmri_region_open(struct region *region, pmr_pool *pool, size_t offset,
                            const char magic[8]);

/* Gives up the claim, if there is one. */
void pmri_region_release(struct region *region);

/* region_list.c. Unlisting covers every region that starts in the range. */
bool pmri_region_is_listed(pmr_pool *pool, size_t offset);
void pmri_region_list(pmr_pool *pool, size_t offset);
void pmri_region_unlist(pmr_pool *pool, size_t offset, size_t size);

static inline char *region_body(const struct region *region) { return region->start + PMR_LINE; }
