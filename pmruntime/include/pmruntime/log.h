/* Append-only logs. After a crash a log holds every entry whose append returned, and perhaps the
 * one that was being appended, whole. */
#ifndef PMRUNTIME_LOG_H
#define PMRUNTIME_LOG_H

#include <pmruntime/pool.h>

#define PMR_LOG_ENTRY_LIMIT 0xffffff

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pmr_log pmr_log;

typedef enum pmr_log_kind {
    PMR_LOG_POPLOG,  /* one barrier an append: a count of the payload's set bits validates it */
    PMR_LOG_RAWL,    /* one barrier: each word has a validity bit */
    PMR_LOG_CLASSIC, /* two: a footer follows the payload */
    PMR_LOG_HEADER,  /* two: the log's size is stored in front of it */
    PMR_LOG_DANCING  /* two: the size goes to one of 64 lines in turn */
} pmr_log_kind;

/* All zeros is a good default: a padded PopLog. */
typedef struct pmr_log_config {
    pmr_log_kind kind;
    bool packed; /* align entries to 8 bytes instead of a cache line: smaller, and slower */
    /* The longest payload, up to PMR_LOG_ENTRY_LIMIT; 0 means 1 MiB. Recovery tells a torn entry
     * from damage by it, so a tight bound detects more. */
    size_t max_entry;
} pmr_log_config;

/* The size of a region that holds `entries` payloads of `length` bytes; 0 if there is none.
 * A NULL `config` is the default, here and below. Thread-safe. */
PMR_API size_t pmr_log_region_size(const pmr_log_config *config, size_t entries, size_t length);

/* Creates an empty log, atomically. PMR_ERR_EXISTS unless the region's first 8 bytes are zero.
 * Thread-safe. */
PMR_API pmr_status pmr_log_create(pmr_pool *pool, size_t offset, size_t size,
                                  const pmr_log_config *config, pmr_log **log);

/* Opens a log and recovers it. PMR_ERR_UNFORMATTED if no creation finished here. Thread-safe. */
PMR_API pmr_status pmr_log_open(pmr_pool *pool, size_t offset, pmr_log **log);

/* Accepts NULL. No other call on the log may be running. */
PMR_API void pmr_log_close(pmr_log *log);

/* Appends an entry, which may be empty, durably. PMR_ERR_FULL if there is no room for it now, and
 * PMR_ERR_SIZE if there never will be. One thread at a time may append; others may read. */
PMR_API pmr_status pmr_log_append(pmr_log *log, const void *payload, size_t length);

/* Copies out the entry at `*cursor` (0 is the first) and advances the cursor; PMR_END after the
 * last. If `capacity` is too small: PMR_ERR_SIZE, `*length` is set and the cursor stays.
 * Thread-safe, except beside pmr_log_truncate(), which ends the life of all cursors. */
PMR_API pmr_status pmr_log_next(const pmr_log *log, size_t *cursor, void *buffer, size_t capacity,
                                size_t *length);

/* Atomically empties the log for reuse. No other call on the log may be running. */
PMR_API pmr_status pmr_log_truncate(pmr_log *log);

/* The bytes that entries occupy, with their framing. Thread-safe. */
PMR_API size_t pmr_log_used(const pmr_log *log);

/* The bytes that entries may occupy. Thread-safe. */
PMR_API size_t pmr_log_capacity(const pmr_log *log);

#ifdef __cplusplus
}
#endif

#endif
