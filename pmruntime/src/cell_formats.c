/* The three ways to update a value in place (van Renen et al., section 3.4). They write through
 * the cache, because the value is likely to be read again. */
#include "barrier.h"
#include "cells.h"
#include "fam.h"

/* Also covers what a process that died before its barrier left visible but not durable. */
static pmr_status persist_all_cells(pmr_cells *cells) {
    return barrier(cells->region.pool, STORED, cells->first, cells->end - cells->first);
}

static size_t fam_size(size_t value_size) { return pmri_fam_blocks(value_size) * WORD; }

static pmr_status fam_write(pmr_cells *cells, char *cell, const char *value) {
    pmri_fam_store((uint64_t *)cell, value, cells->config.value_size);
    return barrier(cells->region.pool, STORED, cell, cells->stride);
}

static void fam_read(const char *cell, char *value, size_t value_size) {
    pmri_fam_load((const uint64_t *)cell, value, value_size);
}

static pmr_status fam_recover(pmr_cells *cells) {
    bool any_torn = false;
    for (char *cell = cells->first; cell < cells->end; cell += cells->stride) {
        enum fam_state state = pmri_fam_state((uint64_t *)cell, cells->config.value_size);
        if (state == FAM_DAMAGED)
            return PMR_ERR_DAMAGED;
        any_torn |= state == FAM_TORN;
    }
    for (char *cell = cells->first; any_torn && cell < cells->end; cell += cells->stride)
        pmri_fam_roll_back((uint64_t *)cell, cells->config.value_size);
    return persist_all_cells(cells);
}

const struct cell_format pmri_fam_cells = {fam_size, fam_write, fam_read, fam_recover};

/* Copy-on-write: a word that is 0 or 1, then the two copies that it chooses between. */

static size_t cow_size(size_t value_size) { return WORD + 2 * value_size; }

static pmr_status cow_write(pmr_cells *cells, char *cell, const char *value) {
    size_t size = cells->config.value_size;
    uint64_t spare = !load_word(cell);
    char *copy = memcpy(cell + WORD + spare * size, value, size);
    TRY(barrier(cells->region.pool, STORED, copy, size));
    store_word(cell, spare);
    return barrier(cells->region.pool, STORED, cell, WORD);
}

static void cow_read(const char *cell, char *value, size_t value_size) {
    memcpy(value, cell + WORD + load_word(cell) * value_size, value_size);
}

static pmr_status cow_recover(pmr_cells *cells) {
    for (const char *cell = cells->first; cell < cells->end; cell += cells->stride)
        if (load_word(cell) > 1)
            return PMR_ERR_DAMAGED;
    return persist_all_cells(cells);
}

const struct cell_format pmri_cow_cells = {cow_size, cow_write, cow_read, cow_recover};

/* Log-based: the bare value, and a PopLog of redo records. Writes take turns, so only the last
 * record can be unapplied. */

struct record {
    uint64_t offset;
    char value[PMR_CELL_LIMIT];
};

static size_t logged_size(size_t value_size) { return value_size; }

static pmr_status apply(pmr_cells *cells, const struct record *record) {
    char *cell = memcpy(cells->first + record->offset, record->value, cells->config.value_size);
    return barrier(cells->region.pool, STORED, cell, cells->config.value_size);
}

static pmr_status log_and_apply(pmr_cells *cells, const struct record *record) {
    if (pmr_log_used(&cells->log) == pmr_log_capacity(&cells->log))
        TRY(pmr_log_truncate(&cells->log));
    TRY(pmr_log_append(&cells->log, record, WORD + cells->config.value_size));
    return apply(cells, record);
}

static pmr_status logged_write(pmr_cells *cells, char *cell, const char *value) {
    struct record record;
    record.offset = cell - cells->first;
    memcpy(record.value, value, cells->config.value_size);
    pthread_mutex_lock(&cells->log_lock);
    pmr_status status = log_and_apply(cells, &record);
    pthread_mutex_unlock(&cells->log_lock);
    return status;
}

static void logged_read(const char *cell, char *value, size_t value_size) {
    memcpy(value, cell, value_size);
}

static pmr_status logged_recover(pmr_cells *cells) {
    TRY(pmri_log_recover(&cells->log));
    struct record record;
    size_t cursor = cells->log.last_recovered, length;
    pmr_status status = pmr_log_next(&cells->log, &cursor, &record, sizeof record, &length);
    if (status == PMR_END)
        return PMR_OK;
    if (status != PMR_OK || length != WORD + cells->config.value_size ||
        record.offset >= (size_t)(cells->end - cells->first) || record.offset % cells->stride)
        return PMR_ERR_DAMAGED;
    return apply(cells, &record);
}

const struct cell_format pmri_logged_cells = {logged_size, logged_write, logged_read,
                                              logged_recover};
