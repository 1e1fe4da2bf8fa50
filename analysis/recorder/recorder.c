#include "recorder.h"

#include <stdlib.h>
#include <string.h>

#include "table.h"

enum { BATCH_EVENTS = 1 << 15, BATCH_DATA = 1 << 20 };

static struct {
    uint64_t count, data_size;
    uint64_t offset[BATCH_EVENTS];
    uint32_t thread[BATCH_EVENTS], site[BATCH_EVENTS], mapping[BATCH_EVENTS], size[BATCH_EVENTS];
    uint8_t kind[BATCH_EVENTS], flags[BATCH_EVENTS];
    uint8_t data[BATCH_DATA + MAX_STORE];
    uint64_t payload_size;
    uint8_t payload[BATCH_DATA + MAX_STORE];
} batch;

void send_events(void) {
    size_t count = batch.count;
    if (!count)
        return;
    if (batch.payload_size)
        tell(TELL_PAYLOAD, batch.payload, batch.payload_size);
    tell_header(TELL_EVENTS, sizeof batch.count + count * (8 + 4 * 4 + 2) + batch.data_size);
    tell_part(&batch.count, sizeof batch.count);
    tell_part(batch.offset, count * 8);
    tell_part(batch.thread, count * 4);
    tell_part(batch.site, count * 4);
    tell_part(batch.mapping, count * 4);
    tell_part(batch.size, count * 4);
    tell_part(batch.kind, count);
    tell_part(batch.flags, count);
    tell_part(batch.data, batch.data_size);
    batch.count = batch.data_size = batch.payload_size = 0;
}

void finish_trace(int wait_status) {
    send_events();
    tell(TELL_END, WORDS(wait_status, stop_requested));
}

void record_loss(enum loss loss) {
    static unsigned told;
    if (!(told & 1u << loss))
        tell(TELL_LOSS, WORDS(loss));
    told |= 1u << loss;
}

void refresh_space(struct thread *thread) {
    struct space *space = thread->space;
    struct answer answer = ask(ASK_MAPS, WORDS(thread->pid, thread->tid));
    space->gone = !answer.count;
    if (space->gone)
        return;
    size_t size = (answer.count - 1) * sizeof *answer.words;
    free(space->ranges);
    space->layout = answer.words[0];
    space->ranges = memcpy(allocate(size), answer.words + 1, size);
    space->count = size / sizeof *space->ranges;
    space->recent = 0;
}

static const struct range *search(struct space *space, uint64_t address) {
    for (size_t low = 0, high = space->count, middle = space->recent; low < high;) {
        const struct range *range = &space->ranges[middle];
        if (address < range->start) {
            high = middle;
        } else if (address >= range->end) {
            low = middle + 1;
        } else {
            space->recent = middle;
            return range;
        }
        middle = (low + high) / 2;
    }
    return NULL;
}

const struct range *range_at(struct thread *thread, uint64_t address) {
    const struct range *range = search(thread->space, address);
    if (range || thread->space->gone)
        return range;
    refresh_space(thread);
    return search(thread->space, address);
}

uint32_t obtain_path(struct path *paths, struct thread *thread, uint32_t parent, uint64_t pc) {
    static size_t used;
    uint32_t slot = path_slot(paths, parent, pc);
    if (paths[slot].pc)
        return slot;
    /* Callers are given up first, so that sites stay exact. */
    bool crowded = used >= PATH_SLOTS / 2, is_root = parent >= PATH_ROOT;
    if (crowded)
        record_loss(LOST_PATH);
    if (used >= (is_root ? PATH_SLOTS / 8 * 7 : PATH_SLOTS / 2))
        return PATH_SLOTS;
    uint32_t callee = is_root ? 0 : paths[parent].site;
    const uint64_t *found = ask(ASK_PATH, WORDS(thread->pid, thread->tid, callee, pc)).words;
    paths[slot] = (struct path){.parent = parent,
                                .site = found[0],
                                .base = crowded ? FRAME_UNKNOWN : found[1],
                                .frame_size = found[2],
                                .saved_bp = found[3]};
    __atomic_store_n(&paths[slot].pc, pc, __ATOMIC_RELEASE);
    used++;
    return slot;
}

uint32_t announced_threads;

uint32_t announce_thread(struct thread *thread) {
    if (!thread->number) {
        tell(TELL_THREAD, WORDS(thread->pid, thread->tid));
        thread->number = ++announced_threads;
    }
    return thread->number - 1;
}

void record(struct thread *thread, struct event event) {
    size_t i = batch.count++;
    batch.offset[i] = event.offset;
    batch.thread[i] = announce_thread(thread);
    batch.site[i] = event.site;
    batch.mapping[i] = event.mapping;
    batch.size[i] = event.size;
    batch.kind[i] = event.kind;
    batch.flags[i] = event.flags;
    if (batch.count == BATCH_EVENTS || batch.data_size + batch.payload_size >= BATCH_DATA)
        send_events();
}

static void locate(struct thread *thread, struct event *event, uint64_t address) {
    const struct range *range = range_at(thread, address);
    if (!range)
        record_loss(LOST_ADDRESS);
    event->mapping = range ? range->mapping : 0;
    event->offset = range ? address - range->origin : address;
}

void record_payload(const void *bytes, size_t size) {
    if (settings.detail < DETAIL_STORES)
        return;
    memcpy(batch.payload + batch.payload_size, bytes, size);
    batch.payload_size += size;
}

void record_with_data(struct thread *thread, struct event event, const void *data) {
    if (data) {
        memcpy(batch.data + batch.data_size, data, event.size);
        batch.data_size += event.size;
    }
    record(thread, event);
}

void record_at(struct thread *thread, struct event event, uint64_t address, const void *data) {
    locate(thread, &event, address);
    record_with_data(thread, event, data);
}

/* What a line held at its last flush. */
static uint64_t *flushed_hash(uint32_t mapping, uint64_t offset) {
    enum { BLOCK_LINES = PAGE_BYTES / LINE_BYTES };
    static struct table blocks;
    uint64_t key = offset / PAGE_BYTES ^ (uint64_t)mapping << 40;
    uint64_t *block = table_obtain(&blocks, key, BLOCK_LINES * sizeof *block);
    return &block[offset / LINE_BYTES % BLOCK_LINES];
}

void record_flush(struct thread *thread, uint8_t kind, uint32_t site, uint64_t address,
                  uint64_t hash) {
    struct event event = {.kind = kind, .site = site};
    locate(thread, &event, address);
    record_hashed_flush(thread, event, hash);
}

void record_hashed_flush(struct thread *thread, struct event event, uint64_t hash) {
    uint64_t *last = flushed_hash(event.mapping, event.offset);
    event.flags = *last == hash ? FLAG_UNCHANGED : 0;
    *last = hash;
    record(thread, event);
}

void record_fence(struct thread *thread, uint8_t kind, uint32_t site) {
    uint8_t flags = thread->non_temporal ? FLAG_NON_TEMPORAL : 0;
    thread->non_temporal = false;
    record(thread, (struct event){.kind = kind, .site = site, .flags = flags});
}
