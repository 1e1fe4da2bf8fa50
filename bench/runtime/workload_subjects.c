#include "workload.h"

static pmr_log_config log_config;
static pmr_log *log_handle;

static void add_entry(struct model *model, const char *payload, size_t length) {
    if (model->size + 1 + length > sizeof model->bytes)
        fail("log", "it holds more than was ever appended");
    model->bytes[model->size] = (char)length;
    memcpy(model->bytes + model->size + 1, payload, length);
    model->size += 1 + length;
}

static pmr_status log_create(pmr_pool *pool, struct model *model) {
    model->size = 0;
    size_t size = pmr_log_region_size(&log_config, 8, log_config.max_entry);
    return pool ? pmr_log_create(pool, 0, size, &log_config, &log_handle) : PMR_OK;
}

static pmr_status log_operate(pmr_pool *pool, struct model *model, uint64_t step) {
    /* A long entry follows the truncation of a short log, and a short one follows that. */
    enum { ALL_ZEROS = 24, TRUNCATE = 1000 };
    static const size_t lengths[] = {20, 70, 0, ALL_ZEROS, 57, TRUNCATE, 8, TRUNCATE, 70, 13, 0};
    size_t length = lengths[step % (sizeof lengths / sizeof *lengths)];
    if (length == TRUNCATE || model->size > 250) {
        model->size = 0;
        return pool ? pmr_log_truncate(log_handle) : PMR_OK;
    }
    char payload[128] = {0};
    if (length != ALL_ZEROS)
        fill_random(payload, length, &step);
    add_entry(model, payload, length);
    return pool ? pmr_log_append(log_handle, payload, length) : PMR_OK;
}

static pmr_status log_open(pmr_pool *pool, struct model *found) {
    char payload[128];
    size_t cursor = 0, length;
    pmr_status status = pmr_log_open(pool, 0, &log_handle);
    while (status == PMR_OK &&
           (status = pmr_log_next(log_handle, &cursor, payload, sizeof payload, &length)) == PMR_OK)
        add_entry(found, payload, length);
    return status == PMR_END ? PMR_OK : status;
}

static void log_close(void) {
    pmr_log_close(log_handle);
    log_handle = NULL;
}

enum { PAGE_SIZE = 3 * PMR_LINE, PAGES = 3 };
static pmr_pages_method pages_method;
static pmr_pages *pages;

static pmr_status pages_create(pmr_pool *pool, struct model *model) {
    memset(model->bytes, 0, model->size = PAGES * PAGE_SIZE);
    pmr_pages_config config = {PAGE_SIZE, PAGES, 2};
    return pool ? pmr_pages_create(pool, 0, &config, &pages) : PMR_OK;
}

static pmr_status pages_operate(pmr_pool *pool, struct model *model, uint64_t step) {
    size_t page = step * 2 / 3 % PAGES;
    uint64_t dirty = 1 + step * 3 % 7;
    char *data = model->bytes + page * PAGE_SIZE;
    /* Two words a line are enough to tear, and keep the crash states few. */
    for (int line = 0; line < PAGE_SIZE / PMR_LINE; line++)
        if (dirty >> line & 1)
            fill_random(data + line * PMR_LINE + 4, 8, &step);
    if (!pool)
        return PMR_OK;
    pmr_pages_set_threshold(pages, 1);
    return dirty == 7 && pages_method != PMR_PAGES_MICROLOG
               ? pmr_pages_write(pages, page, data, PAGE_SIZE)
               : pmr_pages_update(pages, page, data, PAGE_SIZE, &dirty, pages_method);
}

static pmr_status pages_open(pmr_pool *pool, struct model *found) {
    pmr_status status = pmr_pages_open(pool, 0, &pages);
    for (size_t page = 0; status == PMR_OK && page < PAGES; page++, found->size += PAGE_SIZE)
        status = pmr_pages_read(pages, page, found->bytes + found->size, PAGE_SIZE);
    return status;
}

static void pages_close(void) {
    pmr_pages_close(pages);
    pages = NULL;
}

static pmr_cells_config cells_config = {.count = 2, .log_entries = 3};
static pmr_cells *cells;

static pmr_status cells_create(pmr_pool *pool, struct model *model) {
    memset(model->bytes, 0, model->size = cells_config.count * cells_config.value_size);
    return pool ? pmr_cells_create(pool, 0, &cells_config, &cells) : PMR_OK;
}

/* Most writes go to one cell, so that its version wraps. */
static pmr_status cells_operate(pmr_pool *pool, struct model *model, uint64_t step) {
    size_t index = step % 4 == 3, size = cells_config.value_size;
    char *value = model->bytes + index * size;
    fill_random(value, size, &step);
    return pool ? pmr_cells_write(cells, index, value, size) : PMR_OK;
}

static pmr_status cells_open(pmr_pool *pool, struct model *found) {
    size_t size = cells_config.value_size;
    pmr_status status = pmr_cells_open(pool, 0, &cells);
    for (size_t index = 0; status == PMR_OK && index < cells_config.count; index++) {
        status = pmr_cells_read(cells, index, found->bytes + found->size, size);
        found->size += size;
    }
    return status;
}

static void cells_close(void) {
    pmr_cells_close(cells);
    cells = NULL;
}

const struct subject *subject_named(const char *name) {
    static const struct subject subjects[] = {
        {log_create, log_operate, log_open, log_close},
        {pages_create, pages_operate, pages_open, pages_close},
        {cells_create, cells_operate, cells_open, cells_close},
    };
    enum { LOG, PAGES_FAMILY, CELLS };
    char family_name[16] = "", kind[16] = "", detail[16] = "";
    sscanf(name, "%15[a-z]-%15[a-z]-%15s", family_name, kind, detail);
    int family = choose(family_name, (const char *const[]){"log", "pages", "cells", NULL});
    if (family == LOG) {
        log_config = log_named(kind, detail);
        log_config.max_entry = 72;
    } else if (family == PAGES_FAMILY) {
        pages_method = choose(kind, (const char *const[]){"hybrid", "cow", "microlog", NULL});
    } else {
        cells_config.kind = cells_named(kind);
        cells_config.value_size = strtoul(detail, NULL, 10);
        if (cells_config.value_size > 512)
            fail(name, "values are at most 512 bytes");
    }
    return &subjects[family];
}
