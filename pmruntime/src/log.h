/* The inside of a log: a state line, the size fields if the kind has any, then the entries.
 * All zeros is an empty log of any kind. */
#pragma once

#include "region.h"
#include "words.h"

#include <pmruntime/log.h>

/* An entry begins with a sealed word: the payload's length, and a stamp that its format chooses. */
enum { LENGTH_BITS = 24, STAMP_BITS = SEALED_BITS - LENGTH_BITS };

static inline uint64_t entry_header(size_t length, uint64_t stamp) {
    return seal((stamp & LOW_BITS(STAMP_BITS)) << LENGTH_BITS | length);
}

static inline size_t entry_length(const char *entry) {
    return load_word(entry) & LOW_BITS(LENGTH_BITS);
}

/* What the kinds of log differ in. */
struct log_format {
    /* Lines that hold the log's size. A format without them finds its end by validating entries,
     * and relies on everything past the end being zero. */
    size_t size_fields;
    /* The bytes that an entry takes. `alignment` is a word or a line. */
    size_t (*span)(size_t length, size_t alignment);
    /* Writes an entry at the tail, and makes it durable. */
    pmr_status (*write)(pmr_log *log, char *entry, size_t span, const char *payload, size_t length);
    /* Whether all of the entry numbered `log->count` arrived. Its header and span are sound. */
    bool (*is_whole)(const pmr_log *log, const char *entry, size_t span);
    void (*read)(const char *entry, char *payload, size_t length);
};

extern const struct log_format pmri_poplog, pmri_rawl, pmri_classic, pmri_header, pmri_dancing;

struct pmr_log {
    pmr_pool *pool;
    const struct log_format *format;
    size_t alignment, max_entry, capacity;
    char *state, *size_fields, *entries;
    _Atomic size_t tail; /* the end of the last entry, from `entries` */
    size_t count;
    size_t last_recovered; /* the cursor of the last entry that recovery found */
    struct region region;  /* unclaimed in a log that is part of another primitive */
};

/* Lays a log over `size` bytes, without reading or writing them. */
pmr_status pmri_log_attach(pmr_log *log, pmr_pool *pool, char *start, size_t size,
                           const pmr_log_config *config);

/* Finds the end and removes what is torn. A damaged log is left as it is. */
pmr_status pmri_log_recover(pmr_log *log);
