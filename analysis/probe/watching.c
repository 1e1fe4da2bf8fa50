/* The probe's side of syscalls/watched.h: the caller is this thread. */
#include <unistd.h>

#include "probe.h"

enum { MAX_ROBUST_LOCKS = 2048 };

struct surroundings *surroundings;

static struct context *context_of(struct watched *watched) {
    return (void *)((char *)watched - offsetof(struct context, watched));
}

/* What the kernel has just read needs no check. */
bool read_caller(struct watched *watched, void *to, uint64_t from, size_t size) {
    if (!watched->has_succeeded || !from)
        return copy_in(to, from, size);
    memcpy(to, (const void *)from, size);
    return true;
}

uint64_t descriptor_position(struct watched *watched, int descriptor) {
    (void)watched;
    return KERNEL(SYS_lseek, descriptor, 0, SEEK_CUR);
}

int descriptor_flags(struct watched *watched, int descriptor) {
    (void)watched;
    return KERNEL(SYS_fcntl, descriptor, F_GETFL);
}

void hold_others(struct watched *watched, bool holds) {
    holds ? lock_stores(context_of(watched)) : unlock_stores(context_of(watched));
}

struct record *begin_record(struct watched *watched, struct record head, size_t size) {
    struct context *context = context_of(watched);
    /* Without stores, most calls have no event, and need no call path. */
    if (!arena->records_stores)
        head.site = site_of(context, context->calling);
    return new_record(context, head, size);
}

void end_record(struct watched *watched, struct record *record, bool waits) {
    publish(context_of(watched), record);
    if (waits)
        request(context_of(watched), NEED_ROOM);
}

bool find_mapped(struct watched *watched, uint64_t address, struct mapped *mapped) {
    const struct region *region = region_of(context_of(watched), address, true);
    if (region)
        *mapped = (struct mapped){region->end,     offset_in(region, address),
                                  region->mapping, region->is_shared,
                                  region->is_pm,   region->file && region->file->has_path};
    return region;
}

void note_output(struct watched *watched, enum output output, uint64_t start, uint64_t size) {
    struct context *context = context_of(watched);
    uint64_t end = start + least(size, -1 - start);
    if (output == MAY_FILL)
        return keep_first_contents(context, start, end);
    /* Stores to a thread's own stack are not recorded, even if all memory is PM. */
    if (!start || next_pm(context, start, end) == end ||
        (arena->all_is_pm && output != HAS_FILLED && is_on_stack(context, start) &&
         start + RED_ZONE >= context->registers[RSP] && start < context->stack_top))
        return;
    if (output == HAS_FILLED) {
        lock_stores(context);
        log_stores(context, (struct record){.site = watched->site, .flags = FLAG_KERNEL}, start,
                   end);
    } else if (is_readable(start)) {
        keep_for_comparison(context, start, end - start);
    }
}

/* The kernel marks the robust mutexes of a thread that ends, as the program cannot see. */
void log_abandoned_locks(struct context *context, uint32_t site) {
    struct robust_list_head *address, head;
    size_t size;
    if (KERNEL(SYS_get_robust_list, 0, &address, &size) ||
        !copy_in(&head, (uint64_t)address, sizeof head))
        return;
    uint64_t entry = (uint64_t)head.list.next & -2;
    for (int i = 0; i < MAX_ROBUST_LOCKS && entry != (uint64_t)address; i++, entry &= -2) {
        uint64_t place = entry + head.futex_offset;
        const struct region *region = region_of(context, place, false);
        uint32_t word;
        if (region && region->is_pm && copy_in(&word, place, sizeof word) &&
            (word & FUTEX_TID_MASK) == (uint32_t)context->ring->tid) {
            struct record *record = new_record(context,
                                               (struct record){.kind = EVENT_STORE,
                                                               .flags = FLAG_KERNEL,
                                                               .site = site,
                                                               .mapping = region->mapping,
                                                               .offset = offset_in(region, place),
                                                               .size = sizeof word},
                                               sizeof word);
            *(uint32_t *)(record + 1) = (word & FUTEX_WAITERS) | FUTEX_OWNER_DIED;
            publish(context, record);
        }
        if (!copy_in(&entry, entry, sizeof entry))
            return;
    }
}
