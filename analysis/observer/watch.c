/* Deciding when a task has to be stepped: from a PM store until it is durable, and from a fence to
 * the first visible store. Stepping is slow, so it gives up where PM has long been left alone. */
#include "observer.h"

enum {
    MAX_UNFENCED_STEPS = 5000,
    MAX_OTHER_STEPS = 1000,
    MAX_OTHER_STORES = 32,
};

static bool watches_order(void) { return settings.detail >= DETAIL_ORDER; }

bool steps_always(const struct task *task) {
    return settings.all_is_pm && settings.detail >= DETAIL_STORES && task->process->started;
}

bool must_step(const struct task *task) {
    return task->unfenced || task->seeking_store || task->after_clflush || task->unflushed_count ||
           steps_always(task) || task->process->is_open;
}

static void restart_count(struct task *task) { task->steps = task->visible_stores = 0; }

static void forget_unflushed(struct task *task) {
    record(&task->thread, (struct event){.kind = EVENT_UNWATCHED});
    task->unflushed_count = 0;
}

void count_step(struct task *task) {
    if (steps_always(task) || task->process->is_open || !must_step(task))
        return;
    task->steps++;
    if (task->unfenced
            ? task->steps > MAX_UNFENCED_STEPS
            : task->steps > MAX_OTHER_STEPS || task->visible_stores >= MAX_OTHER_STORES) {
        forget_unflushed(task);
        task->unfenced = task->seeking_store = task->after_clflush = false;
    }
}

static void remove_unflushed(struct task *task, uint64_t line) {
    for (size_t i = 0; i < task->unflushed_count; i++)
        if (task->unflushed[i] == line)
            task->unflushed[i] = task->unflushed[--task->unflushed_count];
}

void watch_flush(struct task *task, uint64_t address, bool is_weak) {
    remove_unflushed(task, address & -LINE_BYTES);
    task->unfenced |= is_weak && settings.detail >= DETAIL_STORES;
    task->after_clflush |= !is_weak && watches_order();
    restart_count(task);
}

void watch_fence(struct task *task) {
    task->unfenced = task->after_clflush = false;
    task->seeking_store = watches_order();
    restart_count(task);
}

void watch_pm_store(struct task *task, uint64_t start, uint64_t end, bool bypasses_cache) {
    task->unfenced |= bypasses_cache;
    task->seeking_store = watches_order();
    restart_count(task);
    if (bypasses_cache || !watches_order() || steps_always(task))
        return;
    for (uint64_t line = start & -LINE_BYTES; line < end; line += LINE_BYTES) {
        remove_unflushed(task, line);
        if (task->unflushed_count == MAX_UNFLUSHED)
            forget_unflushed(task);
        task->unflushed[task->unflushed_count++] = line;
    }
}

void watch_visible_store(struct task *task) {
    task->visible_stores++;
    task->seeking_store = false;
}
