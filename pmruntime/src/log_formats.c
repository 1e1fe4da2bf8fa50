/* The five ways to commit a log entry (van Renen et al., section 3.3). */
#include "barrier.h"
#include "log.h"
#include "popcount.h"

static size_t plain_span(size_t length, size_t alignment) {
    return round_up(WORD + length, alignment);
}

static void plain_read(const char *entry, char *payload, size_t length) {
    memcpy(payload, entry + WORD, length);
}

ALWAYS_INLINE void pad(const pmr_log *log, char *end) {
    if (log->alignment == PMR_LINE)
        stream_padding(end);
}

ALWAYS_INLINE void stream_entry(const pmr_log *log, char *entry, uint64_t stamp,
                                const char *payload, size_t length) {
    stream_word(entry, entry_header(length, stamp));
    pad(log, stream_bytes(entry + WORD, payload, length));
}

static bool has_stamp(const char *entry, uint64_t stamp) {
    return load_word(entry) == entry_header(entry_length(entry), stamp);
}

/* PopLog: the stamp counts the payload's set bits. On zeroed memory a missing word can only lower
 * the count. The header is never zero, so an all-zero payload is an entry like any other. */

static pmr_status poplog_write(pmr_log *log, char *entry, size_t span, const char *payload,
                               size_t length) {
    stream_entry(log, entry, pmri_count_bits(payload, length), payload, length);
    return barrier(log->pool, STREAMED, entry, span);
}

static bool poplog_is_whole(const pmr_log *log, const char *entry, size_t span) {
    (void)log, (void)span;
    return has_stamp(entry, pmri_count_bits(entry + WORD, entry_length(entry)));
}

const struct log_format pmri_poplog = {0, plain_span, poplog_write, poplog_is_whole, plain_read};

/* RAWL: every word has its top bit set. Each group of up to 63 payload words is followed by a word
 * that holds the top bits which they gave up. */

enum { RAWL_GROUP = 63 };

static size_t rawl_words(size_t length) {
    size_t payload_words = round_up(length, WORD) / WORD;
    return 1 + payload_words + (payload_words + RAWL_GROUP - 1) / RAWL_GROUP;
}

static size_t rawl_span(size_t length, size_t alignment) {
    return round_up(rawl_words(length) * WORD, alignment);
}

static pmr_status rawl_write(pmr_log *log, char *entry, size_t span, const char *payload,
                             size_t length) {
    stream_word(entry, entry_header(length, log->count));
    char *next = entry + WORD;
    for (size_t done = 0; done < length; next += WORD) {
        uint64_t top_bits = TOP_BIT;
        for (int index = 0; index < RAWL_GROUP && done < length; index++) {
            uint64_t word = length - done >= WORD
                                ? load_word(payload + done)
                                : load_partial_word(payload + done, length - done);
            top_bits |= word >> 63 << index;
            stream_word(next, word | TOP_BIT);
            next += WORD;
            done += WORD;
        }
        stream_word(next, top_bits);
    }
    pad(log, next);
    return barrier(log->pool, STREAMED, entry, span);
}

static bool rawl_is_whole(const pmr_log *log, const char *entry, size_t span) {
    (void)span;
    uint64_t valid = TOP_BIT;
    for (size_t index = rawl_words(entry_length(entry)); index--;)
        valid &= load_word(entry + index * WORD);
    return valid && has_stamp(entry, log->count);
}

static void rawl_read(const char *entry, char *payload, size_t length) {
    const char *next = entry + WORD;
    for (size_t done = 0; done < length; next += WORD) {
        size_t words = min_size(RAWL_GROUP, round_up(length - done, WORD) / WORD);
        uint64_t top_bits = load_word(next + words * WORD);
        for (size_t index = 0; index < words; index++, next += WORD, done += WORD) {
            uint64_t word = (load_word(next) & ~TOP_BIT) | top_bits >> index << 63;
            memcpy(payload + done, &word, min_size(WORD, length - done));
        }
    }
}

const struct log_format pmri_rawl = {0, rawl_span, rawl_write, rawl_is_whole, rawl_read};

/* Classic: the stamp is the entry's sequence number, and a footer repeats the header. When padded,
 * the footer has its own line, so that no line is persisted twice. */

static size_t classic_span(size_t length, size_t alignment) {
    return plain_span(length, alignment) + alignment;
}

static pmr_status classic_write(pmr_log *log, char *entry, size_t span, const char *payload,
                                size_t length) {
    char *footer = entry + span - log->alignment;
    stream_entry(log, entry, log->count, payload, length);
    TRY(barrier(log->pool, STREAMED, entry, footer - entry));
    stream_word(footer, entry_header(length, log->count));
    pad(log, footer + WORD);
    return barrier(log->pool, STREAMED, footer, WORD);
}

static bool classic_is_whole(const pmr_log *log, const char *entry, size_t span) {
    return has_stamp(entry, log->count) &&
           load_word(entry + span - log->alignment) == load_word(entry);
}

const struct log_format pmri_classic = {0, classic_span, classic_write, classic_is_whole,
                                        plain_read};

/* Header: the stamp is the sequence number, and the log ends at the largest of its size fields. */

static pmr_status header_write(pmr_log *log, char *entry, size_t span, const char *payload,
                               size_t length) {
    char *field = log->size_fields + (log->count & (log->format->size_fields - 1)) * PMR_LINE;
    stream_entry(log, entry, log->count, payload, length);
    TRY(barrier(log->pool, STREAMED, entry, span));
    stream_lone_word(field, seal(entry + span - log->entries));
    return barrier(log->pool, STREAMED, field, WORD);
}

static bool header_is_whole(const pmr_log *log, const char *entry, size_t span) {
    (void)span;
    return has_stamp(entry, log->count);
}

const struct log_format pmri_header = {1, plain_span, header_write, header_is_whole, plain_read};
const struct log_format pmri_dancing = {64, plain_span, header_write, header_is_whole, plain_read};
