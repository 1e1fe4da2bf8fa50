/* What all kinds of log share: creation, recovery, iteration and truncation. */
#include "log.h"

#include "barrier.h"

#include <stdlib.h>

enum { DEFAULT_MAX_ENTRY = 1 << 20 };

static const pmr_log_config default_config = {PMR_LOG_POPLOG, false, 0};

static const struct log_format *const formats[] = {
    [PMR_LOG_POPLOG] = &pmri_poplog,   [PMR_LOG_RAWL] = &pmri_rawl,
    [PMR_LOG_CLASSIC] = &pmri_classic, [PMR_LOG_HEADER] = &pmri_header,
    [PMR_LOG_DANCING] = &pmri_dancing,
};
enum { KINDS = sizeof formats / sizeof *formats };

/* The state word is zero, or seals an offset and a flag. With the flag, the log is empty but is
 * still being wiped up to the offset. Without, whole entries are known to reach the offset. */
static uint64_t state_word(size_t offset, bool wiping) { return seal(offset << 1 | wiping); }

static pmr_status configure(pmr_log *log, const pmr_log_config *config) {
    if ((unsigned)config->kind >= KINDS)
        return PMR_ERR_ARGUMENT;
    if (config->max_entry > PMR_LOG_ENTRY_LIMIT)
        return PMR_ERR_SIZE;
    log->format = formats[config->kind];
    log->alignment = config->packed ? WORD : PMR_LINE;
    log->max_entry = config->max_entry ? config->max_entry : DEFAULT_MAX_ENTRY;
    return PMR_OK;
}

static size_t control_size(const pmr_log *log) { return (1 + log->format->size_fields) * PMR_LINE; }

static size_t span_of(const pmr_log *log, size_t length) {
    return log->format->span(length, log->alignment);
}

static bool has_room(const pmr_log *log, size_t size) {
    return size >= control_size(log) + span_of(log, 0);
}

size_t pmr_log_region_size(const pmr_log_config *config, size_t entries, size_t length) {
    pmr_log log;
    if (configure(&log, config ? config : &default_config) != PMR_OK || length > log.max_entry ||
        entries == 0 || entries > SIZE_LIMIT / span_of(&log, length))
        return 0;
    return PMR_LINE + control_size(&log) + round_up(entries * span_of(&log, length), PMR_LINE);
}

pmr_status pmri_log_attach(pmr_log *log, pmr_pool *pool, char *start, size_t size,
                           const pmr_log_config *config) {
    TRY(configure(log, config));
    if (!has_room(log, size))
        return PMR_ERR_SIZE;
    log->pool = pool;
    log->state = start;
    log->size_fields = start + PMR_LINE;
    log->entries = start + control_size(log);
    log->capacity = size - control_size(log);
    return PMR_OK;
}

/* Zeroing many words is not atomic, so the state word says "empty" while it goes on. RAWL's own
 * trick, flipping the validity bit, works only for a log that was filled to its last word. */
static pmr_status empty(pmr_log *log, size_t used) {
    size_t fields = log->format->size_fields;
    char *stale = fields ? log->size_fields : log->entries;
    size_t stale_length = fields ? fields * PMR_LINE : used;

    stream_lone_word(log->state, state_word(used, true));
    TRY(barrier(log->pool, STREAMED, log->state, WORD));
    log->count = 0;
    atomic_store_explicit(&log->tail, 0, memory_order_relaxed);
    pmri_wipe(stale, stale_length);
    TRY(barrier(log->pool, FLUSHED, stale, stale_length));
    stream_lone_word(log->state, 0);
    return barrier(log->pool, STREAMED, log->state, WORD);
}

/* The span that the header at `offset` claims; 0 if it is no header, or runs past `end`. */
static size_t span_at(const pmr_log *log, size_t offset, size_t end) {
    const char *entry = log->entries + offset;
    if (offset >= end || !is_sealed(load_word(entry)) || entry_length(entry) > log->max_entry)
        return 0;
    size_t span = span_of(log, entry_length(entry));
    return span <= end - offset ? span : 0;
}

static void find_whole_entries(pmr_log *log, size_t end) {
    size_t tail = 0, span;
    while ((span = span_at(log, tail, end)) &&
           log->format->is_whole(log, log->entries + tail, span)) {
        log->last_recovered = tail;
        log->count++;
        tail += span;
    }
    atomic_store_explicit(&log->tail, tail, memory_order_relaxed);
}

static pmr_status find_end_by_size_fields(pmr_log *log) {
    size_t end = 0;
    for (size_t field = 0; field < log->format->size_fields; field++) {
        uint64_t word = load_word(log->size_fields + field * PMR_LINE);
        if (!is_sealed_or_zero(word) || unseal(word) > log->capacity || unseal(word) % WORD)
            return PMR_ERR_DAMAGED;
        end = unseal(word) > end ? unseal(word) : end;
    }
    find_whole_entries(log, end);
    return log->tail == end ? PMR_OK : PMR_ERR_DAMAGED;
}

/* A crash leaves at most one torn entry. Anything written beyond it means that the scan stopped
 * at damage, and wiping would destroy good entries. */
static pmr_status find_end_by_scan(pmr_log *log, size_t *torn_length) {
    find_whole_entries(log, log->capacity);
    const char *rest = log->entries + log->tail;
    *torn_length = pmri_written_length(rest, log->capacity - log->tail);
    if (*torn_length == 0)
        return PMR_OK;
    size_t explained =
        load_word(rest) ? span_at(log, log->tail, log->capacity) : span_of(log, log->max_entry);
    return *torn_length <= explained ? PMR_OK : PMR_ERR_DAMAGED;
}

pmr_status pmri_log_recover(pmr_log *log) {
    uint64_t state = load_word(log->state);
    size_t marked = unseal(state) >> 1, torn_length = 0;
    if (!is_sealed_or_zero(state) || marked > log->capacity || marked % WORD)
        return PMR_ERR_DAMAGED;
    if (state & 1)
        return empty(log, marked);

    TRY(log->format->size_fields ? find_end_by_size_fields(log)
                                 : find_end_by_scan(log, &torn_length));
    if (log->tail < marked)
        return PMR_ERR_DAMAGED;
    /* A process that died before its barrier leaves writes that are visible but not durable. */
    flush_lines(log->state, control_size(log));
    flush_lines(log->entries + log->last_recovered, log->tail - log->last_recovered);
    /* The remains of a torn entry could otherwise complete the next one that tears. */
    pmri_wipe(log->entries + log->tail, torn_length);
    return barrier(log->pool, FLUSHED, log->state, control_size(log) + log->tail + torn_length);
}

static pmr_status attach_to_region(pmr_log *log) {
    const struct descriptor *descriptor = &log->region.descriptor;
    const uint64_t *stored = descriptor->parameters;
    pmr_log_config config = {(pmr_log_kind)min_size(stored[0], KINDS), stored[1], stored[2]};
    return pmri_log_attach(log, log->region.pool, region_body(&log->region),
                           descriptor->size - PMR_LINE, &config);
}

static pmr_status create(pmr_log *log, pmr_pool *pool, size_t offset, size_t size,
                         const pmr_log_config *config) {
    TRY(configure(log, config));
    if (size < PMR_LINE || !has_room(log, size - PMR_LINE))
        return PMR_ERR_SIZE;
    TRY(pmri_region_begin(&log->region, pool, offset, size));
    uint64_t *stored = log->region.descriptor.parameters;
    stored[0] = config->kind, stored[1] = config->packed, stored[2] = log->max_entry;
    TRY(attach_to_region(log));
    return pmri_region_commit(&log->region, LOG_MAGIC);
}

static pmr_status load(pmr_log *log, pmr_pool *pool, size_t offset) {
    TRY(pmri_region_open(&log->region, pool, offset, LOG_MAGIC));
    return attach_to_region(log) == PMR_OK ? pmri_log_recover(log) : PMR_ERR_DAMAGED;
}

static pmr_status allocate(pmr_log **log) {
    if (!log)
        return PMR_ERR_ARGUMENT;
    return (*log = calloc(1, sizeof **log)) ? PMR_OK : PMR_ERR_NO_MEMORY;
}

static void destroy(pmr_log *log) {
    pmri_region_release(&log->region);
    free(log);
}

static pmr_status keep_if_ok(pmr_status status, pmr_log **log) {
    if (status != PMR_OK) {
        destroy(*log);
        *log = NULL;
    }
    return status;
}

pmr_status pmr_log_create(pmr_pool *pool, size_t offset, size_t size, const pmr_log_config *config,
                          pmr_log **log) {
    TRY(allocate(log));
    return keep_if_ok(create(*log, pool, offset, size, config ? config : &default_config), log);
}

pmr_status pmr_log_open(pmr_pool *pool, size_t offset, pmr_log **log) {
    TRY(allocate(log));
    return keep_if_ok(load(*log, pool, offset), log);
}

void pmr_log_close(pmr_log *log) {
    if (!log)
        return;
    /* This lets recovery tell damage to the last entries from a tear. The old mark stays true, so
     * there is nothing to wait for. */
    uint64_t mark = log->tail ? state_word(log->tail, false) : 0;
    if (pool_writable(log->pool) == PMR_OK && load_word(log->state) != mark) {
        store_word(log->state, mark);
        flush_lines(log->state, WORD);
    }
    destroy(log);
}

pmr_status pmr_log_append(pmr_log *log, const void *payload, size_t length) {
    if (!log || (!payload && length))
        return PMR_ERR_ARGUMENT;
    TRY(pool_writable(log->pool));
    if (length > log->max_entry)
        return PMR_ERR_SIZE;
    size_t tail = atomic_load_explicit(&log->tail, memory_order_relaxed);
    size_t span = span_of(log, length);
    if (span > log->capacity - tail)
        return span > log->capacity ? PMR_ERR_SIZE : PMR_ERR_FULL;
    TRY(log->format->write(log, log->entries + tail, span, payload, length));
    log->count++;
    atomic_store_explicit(&log->tail, tail + span, memory_order_release);
    return PMR_OK;
}

pmr_status pmr_log_next(const pmr_log *log, size_t *cursor, void *buffer, size_t capacity,
                        size_t *length) {
    if (!log || !cursor || !length || (!buffer && capacity) || *cursor % log->alignment)
        return PMR_ERR_ARGUMENT;
    size_t tail = pmr_log_used(log);
    if (*cursor == tail)
        return PMR_END;
    size_t span = span_at(log, *cursor, tail);
    if (span == 0)
        return PMR_ERR_ARGUMENT;
    const char *entry = log->entries + *cursor;
    *length = entry_length(entry);
    if (*length > capacity)
        return PMR_ERR_SIZE;
    if (*length)
        log->format->read(entry, buffer, *length);
    *cursor += span;
    return PMR_OK;
}

pmr_status pmr_log_truncate(pmr_log *log) {
    if (!log)
        return PMR_ERR_ARGUMENT;
    TRY(pool_writable(log->pool));
    return log->tail ? empty(log, log->tail) : PMR_OK;
}

size_t pmr_log_used(const pmr_log *log) {
    return atomic_load_explicit(&log->tail, memory_order_acquire);
}

size_t pmr_log_capacity(const pmr_log *log) { return log->capacity; }
