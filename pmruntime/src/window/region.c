/* A region's life: loading it, stopping and restarting its writers, and releasing it. */
#define _GNU_SOURCE
#include "region.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    PAGE_BYTES = 4096,
    /* Each island of writable units costs two of the 65,530 mappings that a process may have. */
    MOST_ISLANDS = 8192,
    LARGEST_BATCH_BYTES = 8 << 20,
    /* A final save writes the mark twice. */
    MARK_BYTES = 2 * sizeof(uint64_t),
};

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static void choose_geometry(struct region *region) {
    size_t bytes = region->settings.bytes, window = region->settings.window_bytes - MARK_BYTES;
    size_t unit = PAGE_BYTES;
    if (!region->settings.tracked)
        window = unit = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    while (smaller(window, bytes / 2) / unit > MOST_ISLANDS)
        unit *= 2;
    region->unit_bytes = unit;
    region->unit_count = (bytes + unit - 1) / unit;
    region->mapped_bytes = region->unit_count * unit;
    region->capacity = window >= bytes ? region->unit_count : window / unit;
    size_t batch = smaller(region->capacity / 8, LARGEST_BATCH_BYTES / unit);
    region->batch_capacity = batch ? batch : 1;
}

/* Reading, unlike mapping the file, turns a bad block into an error here and not a SIGBUS later. */
static int load(struct region *region) {
    const struct region_settings *settings = &region->settings;
    for (size_t done = 0; done < settings->bytes;) {
        ssize_t got = pread(settings->file, region->base + done, settings->bytes - done,
                            settings->offset + done);
        if (got < 0 && errno == EINTR)
            continue;
        if (got <= 0)
            return got < 0 ? errno : EIO;
        done += got;
    }
    return 0;
}

static void update_writers(struct region *region) {
    if (region->power_failed || region->pauses > 0) {
        pmr_region_protect(region, 0, region->unit_count, false);
        return;
    }
    if (!region->settings.tracked)
        pmr_region_open_units(region, 0, 1);
    pthread_cond_broadcast(&region->writers_may_go);
    pthread_cond_signal(&region->work_arrived);
}

static int start(struct region *region) {
    region->units = calloc(region->unit_count, sizeof *region->units);
    region->batch = calloc(region->capacity, sizeof *region->batch);
    void *base = mmap(NULL, region->mapped_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    region->base = base == MAP_FAILED ? NULL : base;
    if (!region->units || !region->batch || !region->base)
        return ENOMEM;
    /* A child has no saver, and its copy-on-write faults would slow this process down. */
    madvise(region->base, region->mapped_bytes, MADV_DONTFORK);
    int error = load(region);
    if (error)
        return error;
    pmr_region_protect(region, 0, region->unit_count, false);
    update_writers(region);
    if ((error = pmr_region_register(region)))
        return error;
    if ((error = pmr_start_quiet_thread(&region->saver, pmr_region_run_saver, region)))
        pmr_region_unregister(region);
    return error;
}

static void release(struct region *region) {
    if (region->base)
        munmap(region->base, region->mapped_bytes);
    free(region->batch);
    free(region->units);
    free(region);
}

int pmr_region_open(const struct region_settings *settings, struct region **opened) {
    struct region *region = malloc(sizeof *region);
    if (!region)
        return ENOMEM;
    *region = (struct region){
        .settings = *settings,
        .save_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .work_arrived = PTHREAD_COND_INITIALIZER,
        .writers_may_go = PTHREAD_COND_INITIALIZER,
    };
    TAILQ_INIT(&region->open.units);
    TAILQ_INIT(&region->sealed.units);
    choose_geometry(region);
    int error = start(region);
    if (error)
        release(region);
    else
        *opened = region;
    return error;
}

void pmr_region_close(struct region *region) {
    pmr_region_unregister(region);
    pthread_mutex_lock(&region->lock);
    region->closing = true;
    pthread_cond_signal(&region->work_arrived);
    pthread_mutex_unlock(&region->lock);
    pthread_join(region->saver, NULL);
    release(region);
}

static void add_pauses(struct region *region, int change) {
    pthread_mutex_lock(&region->lock);
    region->pauses += change;
    update_writers(region);
    pthread_mutex_unlock(&region->lock);
}

int pmr_region_save(struct region *region) {
    add_pauses(region, 1);
    int error = pmr_region_save_all(region);
    add_pauses(region, -1);
    return error;
}

void pmr_region_set_power_failed(struct region *region, bool failed) {
    pthread_mutex_lock(&region->lock);
    region->power_failed = failed;
    update_writers(region);
    pthread_mutex_unlock(&region->lock);
}
