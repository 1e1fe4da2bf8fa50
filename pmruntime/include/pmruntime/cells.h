/* Cell arrays: small values, updated in place. After a crash each cell holds the value of its last
 * finished write, or of the one that was under way. */
#ifndef PMRUNTIME_CELLS_H
#define PMRUNTIME_CELLS_H

#include <pmruntime/pool.h>

#define PMR_CELL_LIMIT 4096

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pmr_cells pmr_cells;

typedef enum pmr_cells_kind {
    PMR_CELLS_FAM, /* Failure-Atomic Memory: one barrier a write, a little over twice the room */
    PMR_CELLS_COW, /* two barriers, twice the room */
    PMR_CELLS_LOG  /* two barriers and one log for the array; a read is a plain copy */
} pmr_cells_kind;

typedef struct pmr_cells_config {
    pmr_cells_kind kind;
    size_t value_size; /* a multiple of 4, up to PMR_CELL_LIMIT */
    size_t count;
    size_t log_entries; /* PMR_CELLS_LOG: writes between truncations of the log; 0 means 1024 */
} pmr_cells_config;

/* The size of the region that such an array takes; 0 if `config` is not valid. Thread-safe. */
PMR_API size_t pmr_cells_region_size(const pmr_cells_config *config);

/* Creates an array of zeroed values, atomically. PMR_ERR_EXISTS unless the region's first 8 bytes
 * are zero. Thread-safe. */
PMR_API pmr_status pmr_cells_create(pmr_pool *pool, size_t offset, const pmr_cells_config *config,
                                    pmr_cells **cells);

/* Opens an array and recovers it. PMR_ERR_UNFORMATTED if no creation finished here. Thread-safe. */
PMR_API pmr_status pmr_cells_open(pmr_pool *pool, size_t offset, pmr_cells **cells);

/* Accepts NULL. No other call on the array may be running. */
PMR_API void pmr_cells_close(pmr_cells *cells);

/* What the array was created with. Thread-safe. */
PMR_API pmr_cells_config pmr_cells_get_config(const pmr_cells *cells);

/* Copies a value out. `size` must be the value size. Thread-safe unless this cell is being
 * written. */
PMR_API pmr_status pmr_cells_read(const pmr_cells *cells, size_t index, void *value, size_t size);

/* Replaces a value durably. `size` must be the value size. Thread-safe for different cells. */
PMR_API pmr_status pmr_cells_write(pmr_cells *cells, size_t index, const void *value, size_t size);

#ifdef __cplusplus
}
#endif

#endif
