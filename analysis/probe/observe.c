/* What translated code calls at each flush, fence and store. */
#include "probe.h"

/* Stores to other memory matter only while PM has just been used. These many are recorded after a
 * store to PM, and while a flush awaits its fence. */
enum { WATCHED_AFTER_STORE = 32, WATCHED_UNFENCED = 4096 };

static void watch(struct context *context, uint32_t stores) {
    if (arena->records_order) {
        context->stores_to_watch =
            stores > context->stores_to_watch ? stores : context->stores_to_watch;
        context->is_watching = true;
    }
}

static void complete_flushes(struct context *context) {
    context->unfenced = false;
    watch(context, 1);
}

void on_flush(struct context *context, struct point *point) {
    uint64_t address = context->address + (point->is_in_fs ? context->fs_base : 0);
    struct record head = {.kind = point->kind, .site = site_of(context, point), .offset = address};
    if (arena->may_hold)
        hold_at_flush(context, head.site, address, point->kind != EVENT_CLFLUSH);
    const struct region *region = region_of(context, address, true);
    if (region) {
        head.mapping = region->mapping;
        head.offset = offset_in(region, address);
    } else {
        log_loss(context, LOST_ADDRESS);
    }
    struct record *record = new_record(context, head, sizeof(uint64_t));
    *(uint64_t *)(record + 1) = hash_line((const uint64_t *)(address & -LINE_BYTES));
    publish(context, record);
    if (point->kind != EVENT_CLFLUSH && !context->unfenced)
        context->unfenced = true, context->unfenced_stores = 0;
    watch(context, 1);
}

void on_fence(struct context *context, struct point *point) {
    uint8_t flags = context->non_temporal ? FLAG_NON_TEMPORAL : 0;
    uint32_t site = site_of(context, point);
    if (arena->may_hold)
        hold_at_fence(context, site);
    log_event(context, (struct record){.kind = point->kind, .site = site, .flags = flags});
    context->non_temporal = false;
    complete_flushes(context);
}

static void log_bytes(struct context *context, struct record head, uint64_t address, size_t size) {
    const struct region *region = region_of(context, address, true);
    head.mapping = region->mapping;
    head.offset = offset_in(region, address);
    head.size = size;
    struct record *record = new_record(context, head, size);
    /* Never a wider load, which could not take its bytes from the store that has just been made. */
    if (size == sizeof(uint64_t))
        *(uint64_t *)(record + 1) = *(const uint64_t *)address;
    else
        memcpy(record + 1, (const void *)address, size);
    publish(context, record);
}

bool log_stores(struct context *context, struct record head, uint64_t start, uint64_t end) {
    bool any = false;
    for (head.kind = EVENT_STORE; (start = next_pm(context, start, end)) < end; any = true) {
        uint64_t limit = region_of(context, start, true)->end;
        uint64_t size = (end < limit ? end : limit) - start;
        size = size < MAX_STORE ? size : MAX_STORE - start % LINE_BYTES;
        log_bytes(context, head, start, size);
        if (arena->records_loads)
            arena->stores_made++;
        start += size;
    }
    return any;
}

/* bento reads a pool's file when it is mapped. Other memory is kept page by page, when due. */
void keep_first_contents(struct context *context, uint64_t start, uint64_t end) {
    for (uint64_t page = start & -PAGE_BYTES; arena->all_is_pm && page < end; page += PAGE_BYTES) {
        const struct region *region = region_of(context, page, true);
        if (!region || !region->is_pm || (region->is_shared && region->file->has_path))
            return;
        uint64_t key = offset_in(region, page) / PAGE_BYTES ^ (uint64_t)region->mapping << 40;
        if (key != context->last_kept_page && is_new_page(key))
            log_bytes(context, (struct record){.kind = RECORD_CONTENT}, page, PAGE_BYTES);
        context->last_kept_page = key;
    }
}

void keep_for_comparison(struct context *context, uint64_t start, uint64_t size) {
    uint64_t end = start + size;
    start = next_pm(context, start, end);
    if (start == end || context->span_count == MAX_SPANS)
        return;
    uint64_t limit = region_of(context, start, true)->end;
    end = end < limit ? end : limit;
    if ((start ^ (end - 1)) >= PAGE_BYTES && !is_readable(end - 1))
        end = (start | (PAGE_BYTES - 1)) + 1;
    struct span *span = &context->spans[context->span_count++];
    uint64_t used = span == context->spans ? 0 : span[-1].kept_at + span[-1].size;
    *span = (struct span){start, least(end - start, KEPT_BYTES - used), used};
    keep_first_contents(context, start, start + span->size);
    memcpy(context->kept + span->kept_at, (const void *)start, span->size);
}

/* An aligned word does not tear, so its changes are one store. */
bool log_changes(struct context *context, struct record head) {
    bool any = false;
    for (const struct span *span = context->spans; span < context->spans + context->span_count;
         span++) {
        const uint8_t *before = context->kept + span->kept_at, *after = (const void *)span->start;
        for (size_t word = 0, next; word < span->size; word = next) {
            next = word + sizeof(uint64_t) - (span->start + word) % sizeof(uint64_t);
            size_t low = word, high = next < span->size ? next : span->size;
            while (low < high && before[low] == after[low])
                low++;
            while (low < high && before[high - 1] == after[high - 1])
                high--;
            any |= log_stores(context, head, span->start + low, span->start + high);
        }
    }
    context->span_count = 0;
    return any;
}

static int64_t signed_at(const void *numbers, size_t size, size_t index) {
    return size == 8   ? ((const int64_t *)numbers)[index]
           : size == 4 ? ((const int32_t *)numbers)[index]
                       : ((const int16_t *)numbers)[index];
}

static void set_bounds(struct context *context, const struct point *point, uint64_t rounds) {
    uint64_t size = point->shape.size;
    bool is_backward = point->shape.traits & IS_REPEATED && context->rare_flags & DIRECTION_FLAG;
    context->store_start = is_backward ? context->address + size - size * rounds : context->address;
    context->store_end = context->store_start + size * rounds;
}

void complete_address(struct context *context, const struct point *point) {
    const struct shape *shape = &point->shape;
    if (point->is_in_fs)
        context->address += context->fs_base;
    if (point->form == FORM_BIT_OFFSET)
        context->address +=
            signed_at(context->operand, shape->size, 0) >> 3 & -(int64_t)shape->size;
}

void before_store(struct context *context, struct point *point) {
    const struct shape *shape = &point->shape;
    complete_address(context, point);
    set_bounds(context, point, shape->traits & IS_REPEATED ? context->registers[RCX] : 1);
    uint64_t start = context->store_start, end = context->store_end;
    if (!is_on_stack(context, context->registers[RSP]))
        find_stack(context);
    /* A stack that the program made itself may lie in the heap, among what others see. */
    bool is_private = is_on_stack(context, start) &&
                      start + PAGE_BYTES >= context->registers[RSP] &&
                      start < (context->stack_top - context->registers[RSP] < LARGEST_STACK
                                   ? context->stack_top
                                   : context->registers[RSP] + RED_ZONE);
    context->may_store_to_pm =
        point->form == FORM_SCATTER || (!is_private && next_pm(context, start, end) < end);
    context->is_store_visible = context->is_watching && !is_private && start < end;
    bool is_fence = shape->traits & IS_LOCKED && (context->unfenced || arena->records_order);
    context->storing =
        context->may_store_to_pm || context->is_store_visible || is_fence ? point : NULL;
    if (context->storing)
        context->store_site = site_of(context, point);
    if (arena->may_hold && shape->traits & IS_LOCKED)
        hold_at_fence(context, 0);
    if (arena->may_hold && context->may_store_to_pm)
        mark_for_hold(context, context->store_site, start, shape->traits & IS_NON_TEMPORAL);
    if (point->reads && begin_load(context, point))
        lock_stores(context);
    if (!context->may_store_to_pm)
        return;
    lock_stores(context);
    if (arena->records_loads)
        exclude_loads(context, start, end);
    for (size_t i = 0; i < point->scatter_count; i++) {
        int64_t index = signed_at(context->operand, point->scatter_index_size, i);
        keep_for_comparison(context, start + index * point->scatter_scale, shape->size);
    }
    if (shape->traits & WRITES_SOME && !point->scatter_count)
        keep_for_comparison(context, start, shape->size);
    else if (!point->scatter_count)
        keep_first_contents(context, start, end);
}

static void log_visible_store(struct context *context, struct record head) {
    if (context->stores_to_watch) {
        context->stores_to_watch--;
    } else if (!context->unfenced || context->unfenced_stores++ >= WATCHED_UNFENCED) {
        context->is_watching = false;
        log_event(context, (struct record){.kind = EVENT_UNWATCHED});
        return;
    }
    const struct region *region = region_of(context, context->store_start, true);
    head.kind = EVENT_VISIBLE_STORE;
    head.size = context->store_end - context->store_start;
    head.mapping = region ? region->mapping : 0;
    head.offset = region ? offset_in(region, context->store_start) : context->store_start;
    log_event(context, head);
}

static void finish_store(struct context *context, const struct point *point) {
    uint32_t traits = point->shape.traits;
    struct record head = {.site = context->store_site};
    head.flags = (traits & IS_LOCKED ? FLAG_LOCKED : 0) | (traits & IS_REPEATED ? FLAG_STRING : 0) |
                 (traits & IS_NON_TEMPORAL ? FLAG_NON_TEMPORAL : 0);
    bool is_compared = traits & WRITES_SOME;
    bool reached_pm =
        context->may_store_to_pm &&
        (is_compared ? log_changes(context, head)
                     : log_stores(context, head, context->store_start, context->store_end));
    unlock_stores(context);
    context->storing = NULL;
    if (traits & IS_LOCKED && !reached_pm && (context->unfenced || arena->records_order))
        log_event(context, (struct record){.kind = EVENT_LOCKED, .site = head.site});
    if (traits & IS_LOCKED && (context->unfenced || context->is_watching))
        complete_flushes(context);
    if (reached_pm) {
        context->unfenced |= (traits & IS_NON_TEMPORAL) != 0;
        watch(context, WATCHED_AFTER_STORE);
    } else if (context->is_store_visible) {
        log_visible_store(context, head);
    }
}

void after_store(struct context *context, struct point *point) {
    if (context->loading)
        finish_load(context);
    if (context->storing)
        finish_store(context, point);
    else
        unlock_stores(context);
}

void abandon_store(struct context *context, uint64_t rdi) {
    const struct point *point = context->storing;
    abandon_load(context);
    if (point && point->shape.traits & IS_REPEATED && rdi != context->address) {
        uint64_t bytes =
            context->rare_flags & DIRECTION_FLAG ? context->address - rdi : rdi - context->address;
        set_bounds(context, point, bytes / point->shape.size);
        finish_store(context, point);
    }
    log_changes(context, (struct record){.site = context->store_site});
    unlock_stores(context);
    context->storing = NULL;
}
