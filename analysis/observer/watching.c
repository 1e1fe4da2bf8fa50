/* The observer's side of syscalls/watched.h: the caller is a stopped task.
 *
 * The kernel cannot write to a guarded page, and a call that fails for that reason may have had
 * its effect. So before such a call the process's PM is opened, and until it is closed again, all
 * the process's tasks are stepped. */
#include <stdio.h>
#include <stdlib.h>

#include "observer.h"

static struct surroundings shared;
struct surroundings *surroundings = &shared;

struct kept {
    struct kept *next;
    uint64_t start, size;
    uint8_t bytes[];
};

static struct task *task_of(struct watched *watched) {
    return (void *)((char *)watched - offsetof(struct task, watched));
}

bool read_caller(struct watched *watched, void *to, uint64_t from, size_t size) {
    return read_memory(task_of(watched), from, to, size);
}

static void read_descriptor_state(const struct watched *watched, int descriptor, uint64_t *position,
                                  unsigned *flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fdinfo/%d", watched->tid, descriptor);
    FILE *file = fopen(path, "r");
    if (!file || fscanf(file, "pos: %lu flags: %o", position, flags) != 2)
        *position = *flags = 0;
    if (file)
        fclose(file);
}

uint64_t descriptor_position(struct watched *watched, int descriptor) {
    uint64_t position;
    read_descriptor_state(watched, descriptor, &position, &(unsigned){0});
    return position;
}

int descriptor_flags(struct watched *watched, int descriptor) {
    unsigned flags;
    read_descriptor_state(watched, descriptor, &(uint64_t){0}, &flags);
    return flags;
}

void hold_others(struct watched *watched, bool holds) { task_of(watched)->holds_others = holds; }

struct record *begin_record(struct watched *watched, struct record head, size_t size) {
    static struct record room[LARGEST_RECORD / sizeof head];
    if (settings.detail < DETAIL_STORES)
        head.site = site_of_call(task_of(watched));
    head.words = (sizeof head + size + 7) / 8;
    *room = head;
    return room;
}

void end_record(struct watched *watched, struct record *record, bool waits) {
    (void)waits;
    take_record(&task_of(watched)->thread, record, record->site);
}

bool find_mapped(struct watched *watched, uint64_t address, struct mapped *mapped) {
    const struct range *range = range_at(&task_of(watched)->thread, address);
    if (range)
        *mapped =
            (struct mapped){range->end, address - range->origin, range->mapping, range->shared,
                            range->pm,  range->is_file};
    return range;
}

static bool is_guarded(const struct process *process, uint64_t start, uint64_t end) {
    for (size_t i = 0; i < process->guard_count; i++)
        if (process->guards[i].start < end && start < process->guards[i].end)
            return true;
    return false;
}

void note_output(struct watched *watched, enum output output, uint64_t start, uint64_t size) {
    struct task *task = task_of(watched);
    uint64_t end = start + least(size, -1 - start);
    bool is_pool = is_guarded(task->process, start, end);
    bool is_on_stack = start + RED_ZONE >= task->registers.rsp && start < task->stack_top;
    if (!start || start == end || !(is_pool || (steps_always(task) && !is_on_stack)))
        return;
    if (output == HAS_FILLED) {
        record_stores(task, (struct event){.site = watched->site, .flags = FLAG_KERNEL}, start,
                      end);
        return;
    }
    task->needs_open_pm |= is_pool;
    keep_initial_content(task, start, end);
    for (; output == MAY_CHANGE_SOME && start < end; start += size) {
        size = least(end - start, PAGE_BYTES - start % PAGE_BYTES);
        struct kept *kept = allocate(sizeof *kept + size), **last = &task->kept;
        *kept = (struct kept){NULL, start, size};
        if (!read_memory(task, start, kept->bytes, size))
            return free(kept);
        while (*last)
            last = &(*last)->next;
        *last = kept;
    }
}

void compare_kept(struct task *task, bool records) {
    struct event event = {.site = task->watched.site, .flags = FLAG_KERNEL};
    for (struct kept *kept; (kept = task->kept); free(kept)) {
        task->kept = kept->next;
        if (records)
            record_changes(task, event, kept->start, kept->bytes, kept->size);
    }
}
