/* Which units are unsaved: admitting writes, and sealing. */
#include "window.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { HOTTEST = 31 };

static struct unit_queue *queue_for(struct window *window, enum unit_state state) {
    return state == UNIT_OPEN ? &window->open : state == UNIT_SEALED ? &window->sealed : NULL;
}

void pmri_window_set_state(struct window *window, struct unit *unit, enum unit_state state) {
    struct unit_queue *from = queue_for(window, unit->state), *to = queue_for(window, state);
    if (from) {
        TAILQ_REMOVE(&from->units, unit, link);
        from->length--;
    }
    if (to) {
        TAILQ_INSERT_TAIL(&to->units, unit, link);
        to->length++;
    }
    unit->state = state;
}

void pmri_window_protect(struct window *window, size_t first, size_t count, bool writable) {
    char *start = window->base + first * window->unit_bytes;
    int access = writable ? PROT_READ | PROT_WRITE : PROT_READ;
    if (mprotect(start, count * window->unit_bytes, access) == 0)
        return;
    /* The process is out of mappings. Protecting the whole pool merges its own into one; the
     * open units then fault once more. If that fails too, the window cannot be kept. */
    if (mprotect(window->base, window->mapped_bytes, PROT_READ) != 0 ||
        mprotect(start, count * window->unit_bytes, access) != 0)
        abort();
}

/* Saving starts while writers still have room, and never when everything fits. */
bool pmri_window_is_crowded(const struct window *window) {
    return window->waiting_writers > 0 ||
           (window->capacity < window->unit_count && is_short_of_room(window));
}

static bool has_room_reserved(const struct unit *unit) {
    return unit->state == UNIT_OPEN || unit->state == UNIT_SEALED;
}

/* Writes to an open unit are invisible, so heat is learnt from the saves that came too early. */
static void update_heat(struct window *window, struct unit *unit) {
    bool too_early = unit->state == UNIT_SAVING ||
                     (unit->saved_at && window->units_opened - unit->saved_at < window->capacity);
    unit->heat = too_early ? (4 * unit->heat + 3) & HOTTEST : unit->heat / 2;
    unit->keep_until = window->units_opened + unit->heat * window->capacity;
}

void pmri_window_open_units(struct window *window, size_t first, size_t count) {
    for (struct unit *unit = &window->units[first]; unit < &window->units[first + count]; unit++) {
        if (!has_room_reserved(unit)) {
            if (count == 1)
                update_heat(window, unit);
            else /* A sequential writer needs its run for now, and will not come back to it. */
                unit->keep_until = window->units_opened + 2 * count;
            window->reserved++;
            window->units_opened++;
        }
        pmri_window_set_state(window, unit, UNIT_OPEN);
    }
    if (window->reserved > window->peak_reserved)
        window->peak_reserved = window->reserved;
    pmri_window_protect(window, first, count, true);
}

/* How many units to open at `first`. */
static size_t plan_run(struct window *window, size_t first) {
    if (has_room_reserved(&window->units[first]))
        return 1;
    struct stream *stream = pmri_follow_stream(window->streams, first);
    size_t length = 1;
    while (length < stream->length && length < window->batch_capacity / 4 &&
           length * window->unit_bytes < LONGEST_RUN_BYTES &&
           window->reserved + length < window->capacity && first + length < window->unit_count &&
           !has_room_reserved(&window->units[first + length]))
        length++;
    *stream = (struct stream){first + length, length};
    return length;
}

static bool must_wait(const struct window *window, size_t index) {
    return writers_are_stopped(window) || pmri_notice_is_pending() ||
           (window->reserved >= window->capacity && !has_room_reserved(&window->units[index]));
}

void pmri_window_admit_write(struct window *window, size_t offset) {
    size_t index = offset / window->unit_bytes;
    pthread_mutex_lock(&window->lock);
    window->faults++;
    window->waits += must_wait(window, index);
    while (must_wait(window, index)) {
        window->waiting_writers++;
        pmri_announce(&window->doorbell);
        pthread_cond_wait(&window->writers_may_go, &window->lock);
        window->waiting_writers--;
    }
    pmri_window_open_units(window, index, plan_run(window, index));
    bool crowded = pmri_window_is_crowded(window);
    pthread_mutex_unlock(&window->lock);
    if (crowded)
        pmri_announce(&window->doorbell);
}

void pmri_window_seal(struct window *window, size_t from, size_t to) {
    if (window->config.mode != PMR_WINDOW_USER_DIRECTED)
        return;
    if (to == window->pool->size)
        to = window->mapped_bytes;
    pthread_mutex_lock(&window->lock);
    /* A range that extends the last one is joined to it, since a log seals less than a unit at a
     * time. Only the units that this completes are visited. */
    bool extends =
        from >= window->sealed_from && from <= window->sealed_to && to > window->sealed_to;
    if (!extends)
        window->sealed_from = window->sealed_to = from;
    size_t first = window->sealed_to / window->unit_bytes, before = window->sealed.length;
    if (first * window->unit_bytes < window->sealed_from)
        first++;
    window->sealed_to = to;
    for (size_t index = first; (index + 1) * window->unit_bytes <= to; index++)
        if (window->units[index].state == UNIT_OPEN)
            pmri_window_set_state(window, &window->units[index], UNIT_SEALED);
    size_t after = window->sealed.length;
    pthread_mutex_unlock(&window->lock);
    if (after > before && (before == 0 || after >= window->batch_capacity))
        pmri_announce(&window->doorbell);
}
