/* What translated code calls around a load from PM.
 *
 * The trace must show which store a load saw. So a loading thread announces its lines in its ring,
 * and the one storing thread announces its own in the arena. Where they meet, the load waits if it
 * has not begun, and otherwise the store does. Loads never wait for each other. */
#include <sys/socket.h>
#include <sys/uio.h>

#include "probe.h"

enum { COUNT_BITS = 24, MOST_LINES = (1 << COUNT_BITS) - 1, MOST_PARTS = 1024 };
enum { SPINS_BEFORE_NAP = 1024, NAP_NANOSECONDS = 50000 };

/* The first line of a range and their number, in one word. Files are not told apart. */
static uint64_t lines_of(struct context *context, uint64_t start, uint64_t end) {
    start = next_pm(context, start, end);
    const struct region *region = start < end ? region_of(context, start, true) : NULL;
    if (!region)
        return 0;
    uint64_t count = (end - 1) / LINE_BYTES - start / LINE_BYTES + 1;
    return offset_in(region, start) / LINE_BYTES << COUNT_BITS | least(count, MOST_LINES);
}

static bool meet(uint64_t one, uint64_t other) {
    uint64_t first = one >> COUNT_BITS, others_first = other >> COUNT_BITS;
    return one && other && first < others_first + (other & MOST_LINES) &&
           others_first < first + (one & MOST_LINES);
}

static void pause_for(struct context *context, unsigned attempts) {
    back_off(attempts);
    if (attempts % 1024 == 0)
        request(context, NEED_ROOM); /* does not return if the collector has gone */
}

static bool is_being_stored(uint64_t lines) {
    return meet(lines, __atomic_load_n(&arena->storing, __ATOMIC_SEQ_CST)) &&
           __atomic_load_n(&arena->store_lock, __ATOMIC_ACQUIRE);
}

static void exclude_stores(struct context *context, uint64_t lines) {
    for (unsigned attempts = 1;;) {
        __atomic_exchange_n(&context->ring->loading, lines, __ATOMIC_SEQ_CST);
        if (!is_being_stored(lines))
            return;
        __atomic_store_n(&context->ring->loading, 0, __ATOMIC_RELEASE);
        while (is_being_stored(lines))
            pause_for(context, attempts++);
    }
}

void exclude_loads(struct context *context, uint64_t start, uint64_t end) {
    if (!context->holds_store_lock)
        return;
    uint64_t lines = lines_of(context, start, end);
    __atomic_exchange_n(&arena->storing, lines, __ATOMIC_SEQ_CST);
    for (const struct ring *ring = arena->rings; ring < arena->rings + arena->rings_used; ring++)
        for (unsigned attempts = 1; meet(lines, __atomic_load_n(&ring->loading, __ATOMIC_SEQ_CST));)
            pause_for(context, attempts++);
}

static bool starts_in_pm(struct context *context, uint64_t address) {
    return next_pm(context, address, address + 1) == address;
}

bool begin_load(struct context *context, struct point *point) {
    uint64_t start = context->address, end = start + point->shape.size;
    context->rsi_before = context->registers[RSI];
    context->rdi_before = context->registers[RDI];
    if (!((point->reads & AT_OPERAND && next_pm(context, start, end) < end) ||
          (point->reads & AT_RSI && starts_in_pm(context, context->rsi_before)) ||
          (point->reads & AT_RDI && starts_in_pm(context, context->rdi_before))))
        return false;
    context->load_site = context->storing ? context->store_site : site_of(context, point);
    pause_if_paced(context);
    context->loading = point;
    return true;
}

static void log_loads(struct context *context, struct record head, uint64_t start, uint64_t end) {
    for (head.kind = EVENT_LOAD; (start = next_pm(context, start, end)) < end; start += head.size) {
        const struct region *region = region_of(context, start, true);
        if (!region)
            return;
        head.mapping = region->mapping;
        head.offset = offset_in(region, start);
        head.size = least(least(end, region->end) - start, MAX_STORE);
        log_event(context, head);
    }
}

/* A thread that spins on PM would fill the trace, and its loads say nothing new. */
static bool is_repetition(struct context *context) {
    uint64_t key = fold(context->address, GOLDEN_RATIO) + context->load_site;
    struct recent_load *recent = &context->recent_loads[key % RECENT_LOADS];
    uint64_t stores = __atomic_load_n(&arena->stores_made, __ATOMIC_RELAXED);
    context->load_epoch += recent->key != key || stores != context->stores_seen ||
                           context->ring->head != context->head_after_load;
    bool is_known = recent->epoch == context->load_epoch;
    *recent = (struct recent_load){key, context->load_epoch};
    context->stores_seen = stores;
    context->repetitions = is_known ? context->repetitions + 1 : 0;
    return is_known;
}

/* How far its register has moved tells what a string instruction read. */
static void log_string(struct context *context, struct record head, uint64_t before, uint64_t now) {
    uint64_t element = context->loading->shape.size;
    if (now >= before)
        log_loads(context, head, before, now);
    else
        log_loads(context, head, now + element, before + element);
}

void finish_load(struct context *context) {
    const struct point *point = context->loading;
    struct record head = {.site = context->load_site,
                          .flags = point->shape.traits & IS_LOCKED ? FLAG_LOCKED : 0};
    if (point->reads & AT_OPERAND && !is_repetition(context))
        log_loads(context, head, context->address, context->address + point->shape.size);
    if (point->reads & AT_RSI)
        log_string(context, head, context->rsi_before, context->registers[RSI]);
    if (point->reads & AT_RDI)
        log_string(context, head, context->rdi_before, context->registers[RDI]);
    context->head_after_load = context->ring->head;
    abandon_load(context);
}

void abandon_load(struct context *context) {
    __atomic_store_n(&context->ring->loading, 0, __ATOMIC_RELEASE);
    context->loading = NULL;
}

void before_load(struct context *context, struct point *point) {
    complete_address(context, point);
    if (!begin_load(context, point) || arena->rings_open == 1)
        return;
    uint64_t start = context->address;
    if (point->reads == AT_OPERAND)
        exclude_stores(context, lines_of(context, start, start + point->shape.size));
    else
        lock_stores(context);
}

void after_load(struct context *context, struct point *point) {
    (void)point;
    if (!context->loading)
        return;
    finish_load(context);
    unlock_stores(context);
    /* It waits for another thread, which may need this core. */
    if (context->repetitions && context->repetitions % SPINS_BEFORE_NAP == 0)
        KERNEL(SYS_nanosleep, ((long[]){0, NAP_NANOSECONDS}));
}

static void log_part(struct context *context, uint64_t start, uint64_t size) {
    struct record head = {.site = context->watched.site, .flags = FLAG_KERNEL};
    log_loads(context, head, start, start + least(size, least(LONGEST_RANGE, -1 - start)));
}

void log_kernel_loads(struct context *context) {
    const struct call *call = &context->watched.call;
    if (!has_pm || effect_of(call) != EFFECT_WRITE)
        return;
    uint64_t parts = argument(call, ROLE_VECTOR), count = argument(call, ROLE_SIZE);
    struct msghdr message;
    if (has_argument(call, ROLE_DATA))
        return log_part(context, argument(call, ROLE_DATA), count);
    if (!parts && copy_in(&message, argument(call, ROLE_MESSAGE), sizeof message))
        parts = (uint64_t)message.msg_iov, count = message.msg_iovlen;
    struct iovec part;
    for (uint64_t i = 0; i < count && count <= MOST_PARTS; i++)
        if (copy_in(&part, parts + i * sizeof part, sizeof part))
            log_part(context, (uint64_t)part.iov_base, part.iov_len);
}
