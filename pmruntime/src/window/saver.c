/* Writing units to the file. A unit counts as saved only once fdatasync has succeeded. */
#define _GNU_SOURCE
#include "region.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* How long sealed units wait for a batch to fill, and how long a failed save waits to retry. */
enum { GATHER_MILLISECONDS = 10, RETRY_MILLISECONDS = 100 };

static int write_whole(int file, const void *data, size_t bytes, off_t offset, uint64_t *total) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written = pwrite(file, (const char *)data + done, bytes - done, offset + done);
        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0)
            return written < 0 ? errno : EIO;
        done += written;
        *total += written;
    }
    return 0;
}

static int sync_file(int file) {
    while (fdatasync(file) != 0)
        if (errno != EINTR)
            return errno;
    return 0;
}

static int set_mark(struct region_settings *settings, enum mark mark, uint64_t *total) {
    if (settings->mark == mark)
        return 0;
    uint64_t word = mark;
    int error = write_whole(settings->file, &word, sizeof word, settings->mark_offset, total);
    if (!error)
        error = sync_file(settings->file);
    settings->mark = error ? MARK_UNKNOWN : mark;
    return error;
}

static int ascending(const void *left, const void *right) {
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    return (a > b) - (a < b);
}

static size_t run_length(const size_t *indexes, size_t count) {
    size_t length = 1;
    while (length < count && indexes[length] == indexes[0] + length)
        length++;
    return length;
}

/* Sealed units go first. Open ones go oldest first, but hot ones get more laps. */
static size_t choose_batch(struct region *region, bool everything) {
    size_t count = 0, limit = everything ? region->capacity : region->batch_capacity;
    bool takes_open =
        everything || (pmr_region_is_crowded(region) && region->sealed.length < (limit + 1) / 2);
    while (count < limit) {
        struct unit *unit = TAILQ_FIRST(&region->sealed.units);
        if (!unit && !(takes_open && (unit = TAILQ_FIRST(&region->open.units))))
            break;
        if (!everything && unit->state == UNIT_OPEN && unit->laps > 0) {
            unit->laps--;
            pmr_region_set_state(region, unit, UNIT_OPEN);
        } else {
            pmr_region_set_state(region, unit, UNIT_SAVING);
            region->batch[count++] = unit - region->units;
        }
    }
    qsort(region->batch, count, sizeof *region->batch, ascending);
    return count;
}

static int write_batch(struct region *region, size_t count, uint64_t *total) {
    struct region_settings *settings = &region->settings;
    int error = set_mark(settings, MARK_MIXED, total);
    for (size_t i = 0, length; i < count && !error; i += length) {
        length = run_length(region->batch + i, count - i);
        size_t from = region->batch[i] * region->unit_bytes,
               to = from + length * region->unit_bytes;
        if (to > settings->bytes)
            to = settings->bytes;
        error = write_whole(settings->file, region->base + from, to - from, settings->offset + from,
                            total);
    }
    return error ? error : sync_file(settings->file);
}

/* After a failure the kernel may have dropped the pages, so they are all written again. */
static void finish_batch(struct region *region, size_t count, int error) {
    for (size_t i = 0; i < count; i++) {
        struct unit *unit = &region->units[region->batch[i]];
        bool untouched = unit->state == UNIT_SAVING;
        if (untouched)
            pmr_region_set_state(region, unit, error ? UNIT_SEALED : UNIT_SAVED);
        if (!(untouched && error))
            region->reserved--;
        unit->saved_at = region->units_opened;
    }
}

static int save(struct region *region, bool everything) {
    pthread_mutex_lock(&region->save_lock);
    pthread_mutex_lock(&region->lock);
    size_t count = choose_batch(region, everything);
    for (size_t i = 0, length; i < count && !everything; i += length) {
        length = run_length(region->batch + i, count - i);
        pmr_region_protect(region, region->batch[i], length, false);
    }
    pthread_mutex_unlock(&region->lock);

    uint64_t written = 0;
    int error = count ? write_batch(region, count, &written) : 0;
    if (everything && !error)
        error = set_mark(&region->settings, MARK_WHOLE, &written);

    pthread_mutex_lock(&region->lock);
    finish_batch(region, count, error);
    if (count || everything)
        region->error = error;
    region->bytes_saved += error ? 0 : written;
    pthread_mutex_unlock(&region->lock);
    pthread_mutex_unlock(&region->save_lock);
    pthread_cond_broadcast(&region->writers_may_go);
    return error;
}

int pmr_region_save_all(struct region *region) { return save(region, true); }

static struct timespec in_milliseconds(long delay) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    long nanoseconds = time.tv_nsec + delay * 1000000;
    return (struct timespec){time.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

static bool wait_until(struct region *region, const struct timespec *deadline) {
    return pthread_cond_clockwait(&region->work_arrived, &region->lock, CLOCK_MONOTONIC,
                                  deadline) != ETIMEDOUT;
}

static bool has_urgent_work(const struct region *region) {
    /* A writer that was woken still counts as waiting until it runs. */
    bool has_room = region->reserved + 2 * region->batch_capacity <= region->capacity;
    return region->sealed.length >= region->batch_capacity ||
           (pmr_region_is_crowded(region) && !has_room &&
            region->open.length + region->sealed.length > 0);
}

/* Returns false when the region is closing. */
static bool await_work(struct region *region) {
    pthread_mutex_lock(&region->lock);
    struct timespec deadline = in_milliseconds(RETRY_MILLISECONDS);
    while (region->error && !region->closing && wait_until(region, &deadline))
        continue;
    for (bool gathered = false; !region->closing;) {
        bool stopped = region->power_failed || region->pauses > 0 || !region->settings.tracked;
        if (!stopped && (has_urgent_work(region) || (gathered && region->sealed.length > 0)))
            break;
        deadline = in_milliseconds(GATHER_MILLISECONDS);
        if (!stopped && region->sealed.length > 0)
            gathered = !wait_until(region, &deadline);
        else
            pthread_cond_wait(&region->work_arrived, &region->lock);
    }
    bool running = !region->closing;
    pthread_mutex_unlock(&region->lock);
    return running;
}

void *pmr_region_run_saver(void *argument) {
    struct region *region = argument;
    while (await_work(region)) {
        int error = save(region, false);
        if (error && region->settings.on_error)
            region->settings.on_error(error, region->settings.context);
    }
    return NULL;
}
