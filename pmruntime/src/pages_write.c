/* Copy-on-write, the micro log, and the choice between them (van Renen et al., section 3.2). */
#include "barrier.h"
#include "pages.h"
#include "popcount.h"

/* A maximal run of dirty lines, in bytes. */
struct run {
    size_t start, end;
};

/* The first line from `line` on whose bit differs from `skipped`, which is all zeros or ones. */
static size_t skip_lines(const pmr_pages *pages, const uint64_t *dirty, size_t line,
                         uint64_t skipped) {
    for (; line < pages->lines; line = (line | 63) + 1) {
        uint64_t others = (dirty[line / 64] ^ skipped) >> line % 64;
        if (others)
            return line + __builtin_ctzll(others);
    }
    return pages->lines;
}

static bool next_run(const pmr_pages *pages, const uint64_t *dirty, struct run *run) {
    size_t first = skip_lines(pages, dirty, run->end / PMR_LINE, 0);
    *run = (struct run){first * PMR_LINE, skip_lines(pages, dirty, first, UINT64_MAX) * PMR_LINE};
    return run->start < run->end;
}

static void stream_merged(const pmr_pages *pages, char *copy, const char *old, const char *data,
                          const uint64_t *dirty) {
    size_t done = 0;
    for (struct run run = {0}; next_run(pages, dirty, &run); done = run.end) {
        pmri_stream_lines(copy + done, old + done, run.start - done);
        pmri_stream_lines(copy + run.start, data + run.start, run.end - run.start);
    }
    pmri_stream_lines(copy + done, old + done, pages->config.page_size - done);
}

pmr_status pmri_pages_copy(pmr_pages *pages, size_t page, const char *data, const uint64_t *dirty) {
    struct lane *lane = lane_of(pages, page);
    struct placement old = pages->placements[page];
    struct placement new = {lane->spare, next_version(old.version)};
    char *copy = slot_data(pages, new.slot), *tag = tag_of(pages, new.slot);

    if (dirty)
        stream_merged(pages, copy, slot_data(pages, old.slot), data, dirty);
    else
        pmri_stream_lines(copy, data, pages->config.page_size);
    TRY(barrier(pages->region.pool, STREAMED, copy, pages->config.page_size));
    stream_lone_word(tag, slot_tag(page, new.version));
    TRY(barrier(pages->region.pool, STREAMED, tag, WORD));
    pages->placements[page] = new;
    lane->spare = old.slot;
    return PMR_OK;
}

/* The paper invalidates a log before its next use. Doing so after each use takes the same four
 * barriers, and leaves no old log to be replayed over a newer copy of its page. */
pmr_status pmri_pages_apply(pmr_pages *pages, size_t page, const char *data,
                            const uint64_t *dirty) {
    char *log = microlog_of(pages, page), *target = page_data(pages, page);
    const char *logged = log + PMR_LINE + pages->bitmap_size;
    for (struct run run = {0}; next_run(pages, dirty, &run); logged += run.end - run.start)
        pmri_stream_lines(target + run.start, data ? data + run.start : logged,
                          run.end - run.start);
    for (size_t word = 0; !pmri_cpu.stream && word < bitmap_words(pages); word++)
        for (uint64_t bits = dirty[word]; bits; bits &= bits - 1)
            flush_lines(target + (word * 64 + __builtin_ctzll(bits)) * PMR_LINE, PMR_LINE);
    TRY(barrier(pages->region.pool, FLUSHED, target, pages->config.page_size));
    stream_lone_word(log, 0);
    return barrier(pages->region.pool, STREAMED, log, WORD);
}

pmr_status pmri_pages_log(pmr_pages *pages, size_t page, const char *data, const uint64_t *dirty) {
    char *log = microlog_of(pages, page), *bitmap = log + PMR_LINE;
    char *end = bitmap + pages->bitmap_size;
    stream_padding(stream_bytes(bitmap, (const char *)dirty, bitmap_words(pages) * WORD));
    for (struct run run = {0}; next_run(pages, dirty, &run); end += run.end - run.start)
        pmri_stream_lines(end, data + run.start, run.end - run.start);
    TRY(barrier(pages->region.pool, STREAMED, bitmap, end - bitmap));
    stream_lone_word(log, seal(page));
    TRY(barrier(pages->region.pool, STREAMED, log, WORD));
    return pmri_pages_apply(pages, page, data, dirty);
}

static pmr_status check_page(const pmr_pages *pages, size_t page, const void *data, size_t size) {
    if (!pages || !data || page >= pages->config.page_count)
        return PMR_ERR_ARGUMENT;
    return size == pages->config.page_size ? PMR_OK : PMR_ERR_SIZE;
}

static pmr_status write_in_lane(pmr_pages *pages, size_t page, const char *data,
                                const uint64_t *dirty, bool logged) {
    pthread_mutex_t *lock = &lane_of(pages, page)->lock;
    pthread_mutex_lock(lock);
    /* Checked under the lock: a write that failed leaves the lane in need of recovery. */
    pmr_status status = pool_writable(pages->region.pool);
    if (status == PMR_OK)
        status = logged ? pmri_pages_log(pages, page, data, dirty)
                        : pmri_pages_copy(pages, page, data, dirty);
    pthread_mutex_unlock(lock);
    return status;
}

pmr_status pmr_pages_read(pmr_pages *pages, size_t page, void *data, size_t size) {
    TRY(check_page(pages, page, data, size));
    pthread_mutex_t *lock = &lane_of(pages, page)->lock;
    pthread_mutex_lock(lock);
    memcpy(data, page_data(pages, page), size);
    pthread_mutex_unlock(lock);
    return PMR_OK;
}

pmr_status pmr_pages_write(pmr_pages *pages, size_t page, const void *data, size_t size) {
    TRY(check_page(pages, page, data, size));
    return write_in_lane(pages, page, data, NULL, false);
}

static size_t count_dirty(const pmr_pages *pages, const uint64_t *dirty) {
    return pmri_count_bits((const char *)dirty, bitmap_words(pages) * WORD);
}

pmr_status pmr_pages_update(pmr_pages *pages, size_t page, const void *data, size_t size,
                            const uint64_t *dirty, pmr_pages_method method) {
    TRY(check_page(pages, page, data, size));
    if (!dirty || !bitmap_fits(pages, dirty) || (unsigned)method > PMR_PAGES_MICROLOG)
        return PMR_ERR_ARGUMENT;
    if (skip_lines(pages, dirty, 0, 0) == pages->lines)
        return pool_writable(pages->region.pool);
    if (method == PMR_PAGES_HYBRID && count_dirty(pages, dirty) > pmr_pages_threshold(pages))
        return write_in_lane(pages, page, data, NULL, false);
    return write_in_lane(pages, page, data, dirty, method != PMR_PAGES_COW);
}
