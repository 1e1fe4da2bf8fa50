/* What all kinds of cell array share. */
#include "cells.h"

#include <stdlib.h>

enum { DEFAULT_LOG_ENTRIES = 1024 };

static const struct cell_format *const formats[] = {
    [PMR_CELLS_FAM] = &pmri_fam_cells,
    [PMR_CELLS_COW] = &pmri_cow_cells,
    [PMR_CELLS_LOG] = &pmri_logged_cells,
};
enum { KINDS = sizeof formats / sizeof *formats };

static pmr_log_config log_config(const pmr_cells *cells) {
    return (pmr_log_config){PMR_LOG_POPLOG, false, WORD + cells->config.value_size};
}

/* Returns the region's size, or 0. */
static size_t configure(pmr_cells *cells, pmr_cells_config config) {
    if ((unsigned)config.kind >= KINDS || config.value_size == 0 || config.value_size % 4 ||
        config.value_size > PMR_CELL_LIMIT)
        return 0;
    cells->config = config;
    cells->format = formats[config.kind];
    cells->stride = round_up(cells->format->cell_size(config.value_size), PMR_LINE);
    if (config.count == 0 || config.count > SIZE_LIMIT / cells->stride)
        return 0;
    size_t array_size = config.count * cells->stride;
    if (config.kind != PMR_CELLS_LOG)
        return PMR_LINE + array_size;

    if (config.log_entries == 0)
        cells->config.log_entries = DEFAULT_LOG_ENTRIES;
    /* A log's region size counts a descriptor; the array's own takes its place. */
    pmr_log_config log = log_config(cells);
    size_t log_size = pmr_log_region_size(&log, cells->config.log_entries, log.max_entry);
    return log_size ? array_size + log_size : 0;
}

size_t pmr_cells_region_size(const pmr_cells_config *config) {
    pmr_cells cells;
    return config ? configure(&cells, *config) : 0;
}

static pmr_status attach(pmr_cells *cells) {
    const struct region *region = &cells->region;
    cells->first = region_body(region);
    cells->end = cells->first + cells->config.count * cells->stride;
    if (cells->config.kind != PMR_CELLS_LOG)
        return PMR_OK;
    pmr_log_config log = log_config(cells);
    cells->log_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    return pmri_log_attach(&cells->log, region->pool, cells->end,
                           region->start + region->descriptor.size - cells->end, &log);
}

static pmr_status create(pmr_cells *cells, pmr_pool *pool, size_t offset,
                         const pmr_cells_config *config) {
    if (!config || (unsigned)config->kind >= KINDS)
        return PMR_ERR_ARGUMENT;
    TRY(pmri_region_begin(&cells->region, pool, offset, configure(cells, *config)));
    uint64_t *stored = cells->region.descriptor.parameters;
    stored[0] = config->kind, stored[1] = config->value_size, stored[2] = config->count;
    stored[3] = cells->config.log_entries;
    TRY(attach(cells));
    return pmri_region_commit(&cells->region, CELLS_MAGIC);
}

static pmr_status load(pmr_cells *cells, pmr_pool *pool, size_t offset) {
    TRY(pmri_region_open(&cells->region, pool, offset, CELLS_MAGIC));
    const uint64_t *stored = cells->region.descriptor.parameters;
    pmr_cells_config config = {(pmr_cells_kind)min_size(stored[0], KINDS), stored[1], stored[2],
                               stored[3]};
    if (configure(cells, config) != cells->region.descriptor.size)
        return PMR_ERR_DAMAGED;
    TRY(attach(cells));
    return cells->format->recover(cells);
}

static pmr_status allocate(pmr_cells **cells) {
    if (!cells)
        return PMR_ERR_ARGUMENT;
    return (*cells = calloc(1, sizeof **cells)) ? PMR_OK : PMR_ERR_NO_MEMORY;
}

static pmr_status keep_if_ok(pmr_status status, pmr_cells **cells) {
    if (status != PMR_OK) {
        pmr_cells_close(*cells);
        *cells = NULL;
    }
    return status;
}

pmr_status pmr_cells_create(pmr_pool *pool, size_t offset, const pmr_cells_config *config,
                            pmr_cells **cells) {
    TRY(allocate(cells));
    return keep_if_ok(create(*cells, pool, offset, config), cells);
}

pmr_status pmr_cells_open(pmr_pool *pool, size_t offset, pmr_cells **cells) {
    TRY(allocate(cells));
    return keep_if_ok(load(*cells, pool, offset), cells);
}

void pmr_cells_close(pmr_cells *cells) {
    if (cells)
        pmri_region_release(&cells->region);
    free(cells);
}

pmr_cells_config pmr_cells_get_config(const pmr_cells *cells) { return cells->config; }

static pmr_status check_cell(const pmr_cells *cells, size_t index, const void *value, size_t size) {
    if (!cells || !value || index >= cells->config.count)
        return PMR_ERR_ARGUMENT;
    return size == cells->config.value_size ? PMR_OK : PMR_ERR_SIZE;
}

pmr_status pmr_cells_read(const pmr_cells *cells, size_t index, void *value, size_t size) {
    TRY(check_cell(cells, index, value, size));
    cells->format->read(cells->first + index * cells->stride, value, size);
    return PMR_OK;
}

pmr_status pmr_cells_write(pmr_cells *cells, size_t index, const void *value, size_t size) {
    TRY(check_cell(cells, index, value, size));
    TRY(pool_writable(cells->region.pool));
    return cells->format->write(cells, cells->first + index * cells->stride, value);
}
