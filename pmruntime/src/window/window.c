/* A window's life: loading the pool, pausing and stopping its writers, and releasing it. */
#include "window.h"

#include "../words.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* A final save writes the mark twice. */
enum { LARGEST_BATCH_BYTES = 8 << 20, MARK_BYTES = 2 * sizeof(uint64_t) };

static void choose_geometry(struct window *window) {
    size_t bytes = window->pool->size, room = window->config.window_size - MARK_BYTES;
    size_t unit = is_static(window) ? round_up(bytes, PAGE_BYTES) : pmri_unit_bytes(bytes, room);
    window->unit_bytes = unit;
    window->unit_count = (bytes + unit - 1) / unit;
    window->mapped_bytes = window->unit_count * unit;
    window->capacity = window->config.window_size >= bytes ? window->unit_count : room / unit;
    size_t batch = min_size(window->capacity / 4, LARGEST_BATCH_BYTES / unit);
    window->batch_capacity = batch ? batch : 1;
}

/* Reading, unlike mapping the file, turns a bad block into an error here and not a SIGBUS later. */
static pmr_status load(struct window *window) {
    const pmr_pool *pool = window->pool;
    /* What a dead writer left unsynced would otherwise pass for saved. */
    if (fdatasync(pool->fd) != 0)
        return PMR_ERR_IO;
    for (size_t done = 0; done < pool->size;) {
        ssize_t got =
            pread(pool->fd, window->base + done, pool->size - done, POOL_HEADER_SIZE + done);
        if (got < 0 && errno == EINTR)
            continue;
        if (got <= 0)
            return PMR_ERR_IO;
        done += got;
    }
    posix_fadvise(pool->fd, 0, 0, POSIX_FADV_DONTNEED);
    return PMR_OK;
}

static void update_writers(struct window *window) {
    if (writers_are_stopped(window)) {
        pmri_window_protect(window, 0, window->unit_count, false);
        return;
    }
    if (is_static(window))
        pmri_window_open_units(window, 0, 1);
    pthread_cond_broadcast(&window->writers_may_go);
    pmri_announce(&window->doorbell);
}

static pmr_status start(struct window *window) {
    window->units = calloc(window->unit_count, sizeof *window->units);
    window->batch = calloc(window->capacity, sizeof *window->batch);
    void *base = mmap(NULL, window->mapped_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    window->base = base == MAP_FAILED ? NULL : base;
    if (!window->units || !window->batch || !window->base)
        return PMR_ERR_NO_MEMORY;
    /* A child has no saver, and its copy-on-write faults would slow this process down. */
    madvise(window->base, window->mapped_bytes, MADV_DONTFORK);
    TRY(load(window));
    pmri_window_protect(window, 0, window->unit_count, false);
    update_writers(window);
    TRY(pmri_window_register(window));
    if (pmri_start_thread(&window->saver, pmri_window_run_saver, window))
        return PMR_OK;
    pmri_window_unregister(window);
    return PMR_ERR_NO_MEMORY;
}

static void release(struct window *window) {
    if (window->base)
        munmap(window->base, window->mapped_bytes);
    free(window->batch);
    free(window->units);
    free(window);
}

pmr_status pmri_window_start(pmr_pool *pool, const pmr_window_config *config, enum mark mark) {
    struct window *window = malloc(sizeof *window);
    if (!window)
        return PMR_ERR_NO_MEMORY;
    *window = (struct window){
        .pool = pool,
        .config = *config,
        .mark = mark,
        .save_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .writers_may_go = PTHREAD_COND_INITIALIZER,
    };
    TAILQ_INIT(&window->open.units);
    TAILQ_INIT(&window->sealed.units);
    choose_geometry(window);
    pmr_status status = start(window);
    if (status != PMR_OK) {
        release(window);
        return status;
    }
    pool->data = window->base;
    pool->state = window;
    return PMR_OK;
}

void pmri_window_end(struct window *window) {
    pmri_window_unregister(window);
    pthread_mutex_lock(&window->lock);
    window->closing = true;
    bool has_stopped_writers = window->waiting_writers > 0;
    pmri_announce(&window->doorbell);
    pthread_mutex_unlock(&window->lock);
    pthread_join(window->saver, NULL);
    /* Writers that a power failure stopped sleep inside the window until the process ends. */
    if (!has_stopped_writers)
        release(window);
}

static void add_pauses(struct window *window, int change) {
    pthread_mutex_lock(&window->lock);
    window->pauses += change;
    update_writers(window);
    pthread_mutex_unlock(&window->lock);
}

pmr_status pmri_window_save(struct window *window) {
    add_pauses(window, 1);
    pmr_status status = pmri_window_save_all(window);
    add_pauses(window, -1);
    return status;
}

void pmri_window_stop_writers(struct window *window) {
    window->pool->refusal = PMR_ERR_POWER_FAILED;
    pthread_mutex_lock(&window->lock);
    window->power_failed = true;
    update_writers(window);
    pthread_mutex_unlock(&window->lock);
}
