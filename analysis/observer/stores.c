/* Recording the bytes that an instruction or a system call stored to PM. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <unistd.h>

#include "observer.h"

static int pool_file(const struct range *range) {
    static struct table files;
    int *file = table_obtain(&files, range->mapping, sizeof *file);
    if (!*file) {
        char path[48];
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getppid(), (int)range->file);
        *file = open(path, O_RDWR);
    }
    return *file;
}

/* A plain move is written to the pool's file, which saves three of four stops. */
bool emulate_store(struct task *task, const struct description *is, uint64_t address) {
    const struct guard *guard = guard_at(task->process, address);
    if (!guard || address + is->size > guard->end)
        return false;
    struct user_fpregs_struct vectors;
    uint64_t word = is->source;
    const void *value = &word;
    if (is->traits & COPIES_REGISTER) {
        word = register_value(&task->registers, is->source);
    } else if (is->traits & COPIES_VECTOR) {
        /* A misaligned one may have to fault. */
        if (address % is->size || ptrace(PTRACE_GETFPREGS, task->thread.tid, 0, &vectors))
            return false;
        value = &vectors.xmm_space[is->source * 4];
    } else if (!(is->traits & COPIES_CONSTANT)) {
        return false;
    }
    const struct range *range = range_at(&task->thread, address);
    if (!range || !range->file)
        return false;
    /* Past the file's end the store has to fault, where a write would extend the file. */
    int file = pool_file(range);
    off_t offset = address - range->origin;
    char last;
    return pread(file, &last, 1, offset + is->size - 1) == 1 &&
           pwrite(file, value, is->size, offset) == (ssize_t)is->size;
}

/* bento reads a pool's file when it is mapped. Other memory is kept page by page, when due. */
void keep_initial_content(struct task *task, uint64_t start, uint64_t end) {
    static struct table kept;
    for (uint64_t page = start & -PAGE_BYTES; page < end; page += PAGE_BYTES) {
        const struct range *range = range_at(&task->thread, page);
        if (!range || !range->pm || range->file)
            return;
        struct {
            uint64_t mapping, offset;
            uint8_t bytes[PAGE_BYTES];
        } content;
        content.mapping = range->mapping;
        content.offset = page - range->origin;
        uint64_t key = content.offset / PAGE_BYTES ^ content.mapping << 40;
        bool *done = table_obtain(&kept, key, sizeof *done);
        if (!*done && read_memory(task, page, content.bytes, PAGE_BYTES))
            tell(TELL_CONTENT, &content, sizeof content);
        *done = true;
    }
}

/* Returns whether any of the bytes is in PM. */
bool record_stores(struct task *task, struct event event, uint64_t start, uint64_t end) {
    static uint8_t data[MAX_STORE];
    bool any = false;
    event.kind = EVENT_STORE;
    while (start < end) {
        const struct range *range = range_at(&task->thread, start);
        if (!range)
            break;
        uint64_t size = (end < range->end ? end : range->end) - start;
        event.size = size < MAX_STORE ? size : MAX_STORE - start % LINE_BYTES;
        if (range->pm && read_memory(task, start, data, event.size)) {
            record_at(&task->thread, event, start, data);
            any = true;
        }
        start += event.size;
    }
    return any;
}

/* For at most a page, given what it held before. */
bool record_changes(struct task *task, struct event event, uint64_t start, const uint8_t *before,
                    size_t size) {
    uint8_t after[PAGE_BYTES];
    bool any = false;
    if (!read_memory(task, start, after, size))
        return false;
    for (size_t low = 0, high; low < size; low = high + 1) {
        for (high = low; high < size && before[high] != after[high];)
            high++;
        any |= record_stores(task, event, start + low, start + high);
    }
    return any;
}
