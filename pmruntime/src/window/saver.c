/* Writing units to the file. A unit counts as saved only once fdatasync has succeeded. */
#include "window.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* How long sealed units wait for a batch to fill, and how long a failed save waits to retry. */
enum { GATHER_MILLISECONDS = 10, RETRY_MILLISECONDS = 100 };

enum { SHORTEST_DIRECT_WRITE = 256 << 10 };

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

/* Long runs bypass the page cache where the file system allows it, which spares a copy. */
static int write_range(struct window *window, size_t from, size_t to, uint64_t *total) {
    int file = window->pool->fd;
    const char *data = window->base + from;
    size_t bytes = to - from;
    off_t offset = POOL_HEADER_SIZE + from;
    if (bytes >= SHORTEST_DIRECT_WRITE && fcntl(file, F_SETFL, O_DIRECT) == 0) {
        int error = write_whole(file, data, bytes, offset, total);
        fcntl(file, F_SETFL, 0);
        if (error != EINVAL)
            return error;
    }
    return write_whole(file, data, bytes, offset, total);
}

static pmr_status status_of(int error) {
    if (error == ENOSPC || error == EDQUOT || error == EFBIG)
        return PMR_ERR_NO_SPACE;
    return error ? PMR_ERR_IO : PMR_OK;
}

/* The first write to a block that is only reserved costs a journal commit, which a save on backup
 * power can do without. */
pmr_status pmri_window_prefill(struct window *window) {
    uint64_t written = 0;
    pthread_mutex_lock(&window->save_lock);
    int error = write_range(window, 0, window->pool->size, &written);
    pthread_mutex_unlock(&window->save_lock);
    return status_of(error ? error : pmri_sync_file(fdatasync, window->pool->fd));
}

static int set_mark(struct window *window, enum mark mark, uint64_t *total) {
    if (window->mark == mark)
        return 0;
    uint64_t word = mark == MARK_MIXED ? POOL_MIXED_MARK : 0;
    int error = write_whole(window->pool->fd, &word, sizeof word, POOL_MARK_OFFSET, total);
    if (!error)
        error = pmri_sync_file(fdatasync, window->pool->fd);
    window->mark = error ? MARK_UNKNOWN : mark;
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

/* Sealed units go first. Open ones go oldest first, but hot ones may keep 3/4 of the window. */
static size_t choose_batch(struct window *window, bool everything) {
    size_t count = 0, limit = everything ? window->capacity : window->batch_capacity;
    bool takes_open =
        everything || (pmri_window_is_crowded(window) && window->sealed.length < (limit + 1) / 2);
    size_t queued = window->sealed.length + window->open.length, hot = 0;
    while (count < limit && count + hot < queued) {
        struct unit *unit = TAILQ_FIRST(&window->sealed.units);
        if (!unit && !(takes_open && (unit = TAILQ_FIRST(&window->open.units))))
            break;
        bool is_hot = unit->state == UNIT_OPEN && window->units_opened < unit->keep_until;
        if (is_hot && !everything && hot < window->capacity * 3 / 4) {
            hot++;
            pmri_window_set_state(window, unit, UNIT_OPEN);
        } else {
            pmri_window_set_state(window, unit, UNIT_SAVING);
            window->batch[count++] = unit - window->units;
        }
    }
    /* A batch that filled early has seen only some of the hot units. */
    size_t remembered = count + hot < queued ? window->hot * 7 / 8 : 0;
    window->hot = hot > remembered ? hot : remembered;
    qsort(window->batch, count, sizeof *window->batch, ascending);
    return count;
}

static int write_batch(struct window *window, size_t count, uint64_t *total) {
    int error = set_mark(window, MARK_MIXED, total);
    for (size_t i = 0, length; i < count && !error; i += length) {
        length = run_length(window->batch + i, count - i);
        size_t from = window->batch[i] * window->unit_bytes,
               to = from + length * window->unit_bytes;
        if (to > window->pool->size)
            to = window->pool->size;
        error = write_range(window, from, to, total);
    }
    return error ? error : pmri_sync_file(fdatasync, window->pool->fd);
}

/* After a failure the kernel may have dropped the pages, so they are all written again. */
static void finish_batch(struct window *window, size_t count, int error) {
    for (size_t i = 0; i < count; i++) {
        struct unit *unit = &window->units[window->batch[i]];
        bool untouched = unit->state == UNIT_SAVING;
        if (untouched)
            pmri_window_set_state(window, unit, error ? UNIT_SEALED : UNIT_SAVED);
        if (!(untouched && error))
            window->reserved--;
        unit->saved_at = window->units_opened;
    }
}

static pmr_status save(struct window *window, bool everything) {
    pthread_mutex_lock(&window->save_lock);
    pthread_mutex_lock(&window->lock);
    size_t count = choose_batch(window, everything);
    for (size_t i = 0, length; i < count && !everything; i += length) {
        length = run_length(window->batch + i, count - i);
        pmri_window_protect(window, window->batch[i], length, false);
    }
    pthread_mutex_unlock(&window->lock);

    uint64_t written = 0;
    int error = count ? write_batch(window, count, &written) : 0;
    if (everything && !error)
        error = set_mark(window, MARK_WHOLE, &written);

    pmr_status status = status_of(error);

    pthread_mutex_lock(&window->lock);
    finish_batch(window, count, error);
    if (count || everything)
        window->error = status;
    window->bytes_saved += error ? 0 : written;
    pthread_mutex_unlock(&window->lock);
    pthread_mutex_unlock(&window->save_lock);
    pthread_cond_broadcast(&window->writers_may_go);
    return status;
}

pmr_status pmri_window_save_all(struct window *window) { return save(window, true); }

static bool has_urgent_work(const struct window *window) {
    /* A writer that was woken still counts as waiting until it runs. */
    return window->sealed.length >= window->batch_capacity ||
           (pmri_window_is_crowded(window) && is_short_of_room(window) &&
            window->open.length + window->sealed.length > 0);
}

static enum work look_for_work(void *context) {
    struct window *window = context;
    pthread_mutex_lock(&window->lock);
    bool may_save = !writers_are_stopped(window) && !is_static(window);
    bool is_urgent = may_save && has_urgent_work(window);
    bool has_work = is_urgent || (may_save && window->sealed.length > 0);
    is_urgent = (is_urgent && !window->error) || window->closing;
    pthread_mutex_unlock(&window->lock);
    return is_urgent ? URGENT_WORK : has_work ? WORK_TO_GATHER : NO_WORK;
}

void pmri_window_report(const struct window *window, pmr_status status) {
    if (status != PMR_OK && window->config.on_error)
        window->config.on_error(status, window->config.context);
}

void *pmri_window_run_saver(void *context) {
    for (struct window *window = context;; pmri_window_report(window, save(window, false))) {
        int delay = window->error ? RETRY_MILLISECONDS : GATHER_MILLISECONDS;
        pmri_await_work(&window->doorbell, delay, IDLE_MILLISECONDS, look_for_work, window);
        if (window->closing)
            return NULL;
    }
}
