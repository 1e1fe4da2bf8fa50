/* Which units are unsaved: admitting writes, and sealing. */
#include "region.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { HOTTEST = 15, LONGEST_RUN_BYTES = 1 << 20 };

static struct unit_queue *queue_for(struct region *region, enum unit_state state) {
    return state == UNIT_OPEN ? &region->open : state == UNIT_SEALED ? &region->sealed : NULL;
}

void pmr_region_set_state(struct region *region, struct unit *unit, enum unit_state state) {
    struct unit_queue *from = queue_for(region, unit->state), *to = queue_for(region, state);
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

void pmr_region_protect(struct region *region, size_t first, size_t count, bool writable) {
    char *start = region->base + first * region->unit_bytes;
    int access = writable ? PROT_READ | PROT_WRITE : PROT_READ;
    if (mprotect(start, count * region->unit_bytes, access) == 0)
        return;
    /* The process is out of mappings. Protecting all of the region merges its own into one; the
     * open units then fault once more. If that fails too, the window cannot be kept. */
    if (mprotect(region->base, region->mapped_bytes, PROT_READ) != 0 ||
        mprotect(start, count * region->unit_bytes, access) != 0)
        abort();
}

/* Saving starts while writers still have room, and never when everything fits. */
bool pmr_region_is_crowded(const struct region *region) {
    return region->waiting_writers > 0 ||
           (region->capacity < region->unit_count &&
            region->reserved + 2 * region->batch_capacity > region->capacity);
}

static bool has_room_reserved(const struct unit *unit) {
    return unit->state == UNIT_OPEN || unit->state == UNIT_SEALED;
}

/* Writes to an open unit are invisible, so heat is learnt from the saves that came too early. */
static void update_heat(struct region *region, struct unit *unit) {
    bool too_early = unit->state == UNIT_SAVING ||
                     (unit->saved_at && region->units_opened - unit->saved_at < region->capacity);
    unit->heat = too_early ? (2 * unit->heat + 1) & HOTTEST : unit->heat / 2;
    unit->laps = unit->heat;
}

void pmr_region_open_units(struct region *region, size_t first, size_t count) {
    for (struct unit *unit = &region->units[first]; unit < &region->units[first + count]; unit++) {
        if (!has_room_reserved(unit)) {
            update_heat(region, unit);
            region->reserved++;
            region->units_opened++;
        }
        pmr_region_set_state(region, unit, UNIT_OPEN);
    }
    if (region->reserved > region->peak_reserved)
        region->peak_reserved = region->reserved;
    pmr_region_protect(region, first, count, true);
}

/* How many units to open at `first`: ever more for a sequential writer, so that it rarely faults.
 */
static size_t plan_run(struct region *region, size_t first) {
    if (has_room_reserved(&region->units[first]))
        return 1;
    struct stream *streams = region->streams;
    size_t found = 0;
    while (found < STREAMS - 1 && streams[found].next != first)
        found++;
    size_t wanted = streams[found].next == first ? 2 * streams[found].length : 1, length = 1;
    while (length < wanted && length < region->batch_capacity / 2 &&
           length * region->unit_bytes < LONGEST_RUN_BYTES &&
           region->reserved + length < region->capacity && first + length < region->unit_count &&
           !has_room_reserved(&region->units[first + length]))
        length++;
    /* Scattered faults pass through the back half, where they cannot push a proven stream out. */
    size_t place = wanted > 1 ? 0 : STREAMS / 2;
    for (; found > place; found--)
        streams[found] = streams[found - 1];
    streams[place] = (struct stream){first + length, length};
    return length;
}

static bool must_wait(const struct region *region, size_t index) {
    return region->power_failed || region->pauses > 0 ||
           (region->reserved >= region->capacity && !has_room_reserved(&region->units[index]));
}

void pmr_region_admit_write(struct region *region, size_t offset) {
    size_t index = offset / region->unit_bytes;
    pthread_mutex_lock(&region->lock);
    region->faults++;
    region->waits += must_wait(region, index);
    while (must_wait(region, index)) {
        region->waiting_writers++;
        pthread_cond_signal(&region->work_arrived);
        pthread_cond_wait(&region->writers_may_go, &region->lock);
        region->waiting_writers--;
    }
    pmr_region_open_units(region, index, plan_run(region, index));
    bool crowded = pmr_region_is_crowded(region);
    pthread_mutex_unlock(&region->lock);
    if (crowded)
        pthread_cond_signal(&region->work_arrived);
}

void pmr_region_seal(struct region *region, size_t from, size_t to) {
    if (!region->settings.obeys_seals)
        return;
    if (to == region->settings.bytes)
        to = region->mapped_bytes;
    pthread_mutex_lock(&region->lock);
    /* A range that extends the last one is joined to it, since a log seals less than a unit at a
     * time. Only the units that this completes are visited. */
    bool extends =
        from >= region->sealed_from && from <= region->sealed_to && to > region->sealed_to;
    if (!extends)
        region->sealed_from = region->sealed_to = from;
    size_t first = region->sealed_to / region->unit_bytes, before = region->sealed.length;
    if (first * region->unit_bytes < region->sealed_from)
        first++;
    region->sealed_to = to;
    for (size_t index = first; (index + 1) * region->unit_bytes <= to; index++)
        if (region->units[index].state == UNIT_OPEN)
            pmr_region_set_state(region, &region->units[index], UNIT_SEALED);
    size_t after = region->sealed.length;
    pthread_mutex_unlock(&region->lock);
    if (after > before && (before == 0 || after >= region->batch_capacity))
        pthread_cond_signal(&region->work_arrived);
}
