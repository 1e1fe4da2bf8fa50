/* Recording the bytes that an instruction or a system call stored to PM. */
#include <cpuid.h>
#include <elf.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <unistd.h>

#include "observer.h"

/* Zero if it is not open. */
static int *pool_file(const struct range *range) {
    static struct table files;
    return table_obtain(&files, range->mapping, sizeof(int));
}

void open_pool_file(struct task *task, uint64_t address, int descriptor) {
    const struct range *range = range_at(&task->thread, address);
    char link[64];
    descriptor_link(link, task->thread.tid, descriptor);
    if (range && range->is_read && !*pool_file(range))
        *pool_file(range) = open(link, O_RDWR);
}

enum state_part { YMM_UPPER = 2, ZMM_UPPER = 6, ZMM_16_TO_31 = 7 };

static size_t state_offset(enum state_part part) {
    static unsigned offsets[ZMM_16_TO_31 + 1];
    unsigned unused;
    if (!offsets[part])
        __cpuid_count(0xd, part, unused, offsets[part], unused, unused);
    return offsets[part];
}

/* A vector register lies in up to three parts of the xsave area. */
static bool read_vector(const struct task *task, size_t number, size_t size, uint8_t *value) {
    uint8_t state[PAGE_BYTES];
    struct iovec area = {state, sizeof state};
    if (ptrace(PTRACE_GETREGSET, task->thread.tid, NT_X86_XSTATE, &area))
        return false;
    if (number >= 16) {
        memcpy(value, state + state_offset(ZMM_16_TO_31) + (number - 16) * 64, size);
        return true;
    }
    memcpy(value, state + offsetof(struct user_fpregs_struct, xmm_space) + number * 16, 16);
    if (size > 16)
        memcpy(value + 16, state + state_offset(YMM_UPPER) + number * 16, 16);
    if (size > 32)
        memcpy(value + 32, state + state_offset(ZMM_UPPER) + number * 32, 32);
    return true;
}

/* A plain move is written to the pool's file, which saves three of four stops. */
bool emulate_store(struct task *task, const struct description *is, uint64_t address) {
    const struct guard *guard = guard_at(task->process, address);
    if (!guard || address + is->size > guard->end)
        return false;
    uint8_t vector[64];
    uint64_t word = is->source;
    const void *value = &word;
    if (is->traits & COPIES_REGISTER) {
        word = register_value(&task->registers, is->source);
    } else if (is->traits & COPIES_VECTOR) {
        if (address % is->alignment || !read_vector(task, is->source, is->size, vector))
            return false;
        value = vector;
    } else if (!(is->traits & COPIES_CONSTANT)) {
        return false;
    }
    const struct range *range = range_at(&task->thread, address);
    if (!range || *pool_file(range) <= 0)
        return false;
    /* Past the file's end the store has to fault, where a write would extend the file. */
    int file = *pool_file(range);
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
        if (!range || !range->pm || range->is_read)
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
    /* An aligned word does not tear, so its changes are one store. */
    for (size_t word = 0, next; word < size; word = next) {
        next = word + sizeof(uint64_t) - (start + word) % sizeof(uint64_t);
        size_t low = word, high = least(next, size);
        while (low < high && before[low] == after[low])
            low++;
        while (low < high && before[high - 1] == after[high - 1])
            high--;
        any |= record_stores(task, event, start + low, start + high);
    }
    return any;
}
