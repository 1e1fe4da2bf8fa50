/* Save-window pools as a kind of pool, and their public functions. */
#include "window.h"

#include "../words.h"

#include <unistd.h>

static pmr_status check_config(const pmr_window_config *config, size_t pool_size) {
    if (!config || (unsigned)config->mode > PMR_WINDOW_STATIC)
        return PMR_ERR_ARGUMENT;
    bool all_fits = config->window_size >= pool_size;
    bool can_rotate =
        config->mode != PMR_WINDOW_STATIC && config->window_size >= PMR_WINDOW_MINIMUM;
    return all_fits || can_rotate ? PMR_OK : PMR_ERR_SIZE;
}

static pmr_status map(pmr_pool *pool, const void *settings) {
    const pmr_window_config *config = settings;
    TRY(check_config(config, pool->size));
    pmr_status mark = pmri_pool_file_check_mark(pool);
    if (mark != PMR_OK && !(mark == PMR_ERR_UNSAVED && config->salvage))
        return mark;
    return pmri_window_start(pool, config, mark == PMR_OK ? MARK_WHOLE : MARK_MIXED);
}

/* A store is durable once it is made, unless the disk would fail the final save. */
static pmr_status check_disk(pmr_pool *pool, const void *address, size_t length) {
    (void)address, (void)length;
    const struct window *window = pool->state;
    return window->error == PMR_OK ? PMR_OK : PMR_ERR_IO;
}

static pmr_status unmap(pmr_pool *pool) {
    pmri_window_stop_writers(pool->state);
    pmr_status status = pmri_window_save(pool->state);
    pmri_window_end(pool->state);
    return status;
}

static const struct pool_kind window_kind = {map, check_disk, unmap};

static pmr_status check_pool(const pmr_pool *pool) {
    return pool && pool->kind == &window_kind ? PMR_OK : PMR_ERR_ARGUMENT;
}

pmr_status pmr_window_create(const char *path, const char *layout, size_t size,
                             const pmr_window_config *config, pmr_pool **pool) {
    if (pool)
        *pool = NULL;
    TRY(check_config(config, size));
    TRY(pmri_pool_create(path, layout, size, 0, &window_kind, config, pool));
    pmr_status status = pmri_window_prefill((*pool)->state);
    if (status != PMR_OK) {
        unlink(path);
        pmr_pool_close(*pool);
        *pool = NULL;
    }
    return status;
}

pmr_status pmr_window_open(const char *path, const char *layout, const pmr_window_config *config,
                           pmr_pool **pool) {
    return pmri_pool_open(path, layout, 0, &window_kind, config, pool);
}

pmr_status pmr_window_seal(pmr_pool *pool, const void *address, size_t length) {
    if (!pool)
        return PMR_ERR_ARGUMENT;
    size_t offset = (uintptr_t)address - (uintptr_t)pool->data;
    if (offset > pool->size || length > pool->size - offset)
        return PMR_ERR_ARGUMENT;
    if (pool->kind == &window_kind && length > 0)
        pmri_window_seal(pool->state, offset, offset + length);
    return PMR_OK;
}

pmr_status pmr_window_save(pmr_pool *pool) {
    TRY(check_pool(pool));
    return pmri_window_save(pool->state);
}

pmr_status pmr_window_power_fail(pmr_pool *pool) {
    TRY(check_pool(pool));
    pmri_window_stop_writers(pool->state);
    return pmri_window_save(pool->state);
}

pmr_status pmr_window_get_stats(const pmr_pool *pool, pmr_window_stats *stats) {
    TRY(check_pool(pool));
    if (!stats)
        return PMR_ERR_ARGUMENT;
    struct window *window = pool->state;
    /* The last unit may reach past the pool's end. */
    size_t most = pool->size;
    pthread_mutex_lock(&window->lock);
    *stats = (pmr_window_stats){
        .unsaved = min_size(window->reserved * window->unit_bytes, most),
        .peak_unsaved = min_size(window->peak_reserved * window->unit_bytes, most),
        .written = window->bytes_saved,
        .faults = window->faults,
        .waits = window->waits,
        .error = window->error,
    };
    pthread_mutex_unlock(&window->lock);
    return PMR_OK;
}
