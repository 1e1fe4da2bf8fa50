/* The inside of a cell array: the cells, each aligned to a line, then the log if there is one. */
#pragma once

#include "log.h"

#include <pmruntime/cells.h>

/* What the kinds of array differ in. A cell of zeros holds a value of zeros. */
struct cell_format {
    size_t (*cell_size)(size_t value_size);
    pmr_status (*write)(pmr_cells *cells, char *cell, const char *value);
    void (*read)(const char *cell, char *value, size_t value_size);
    /* Leaves a damaged array as it is. */
    pmr_status (*recover)(pmr_cells *cells);
};

extern const struct cell_format pmri_fam_cells, pmri_cow_cells, pmri_logged_cells;

struct pmr_cells {
    struct region region;
    const struct cell_format *format;
    pmr_cells_config config;
    size_t stride;
    char *first, *end;
    pmr_log log; /* each entry is a cell's offset from `first`, then its new value */
    pthread_mutex_t log_lock;
};
