/* The hybrid's threshold: the number of dirty lines at which the micro log stops winning. */
#include "pages.h"

#include <stdlib.h>
#include <x86intrin.h>

enum { TRIALS = 15 };

struct experiment {
    pmr_pages *pages;
    char *data;
    uint64_t *dirty;
    size_t writes;
};

size_t pmr_pages_threshold(const pmr_pages *pages) {
    return atomic_load_explicit(&pages->threshold, memory_order_relaxed);
}

void pmr_pages_set_threshold(pmr_pages *pages, size_t lines) {
    atomic_store_explicit(&pages->threshold, lines, memory_order_relaxed);
}

/* Writes a page's own contents back to it. */
static pmr_status time_write(struct experiment *experiment, bool logged, uint64_t *ticks) {
    pmr_pages *pages = experiment->pages;
    size_t page = experiment->writes++ * 2654435761u % pages->config.page_count;
    pthread_mutex_t *lock = &lane_of(pages, page)->lock;
    pthread_mutex_lock(lock);
    memcpy(experiment->data, page_data(pages, page), pages->config.page_size);
    /* A page that is written back was read long ago, so it is not in the cache. */
    for (size_t line = 0; line < pages->lines; line++)
        _mm_clflush(page_data(pages, page) + line * PMR_LINE);
    _mm_mfence();
    uint64_t start = __rdtsc();
    pmr_status status = pool_writable(pages->region.pool);
    if (status == PMR_OK)
        status = logged ? pmri_pages_log(pages, page, experiment->data, experiment->dirty)
                        : pmri_pages_copy(pages, page, experiment->data, NULL);
    _mm_mfence();
    *ticks = __rdtsc() - start;
    pthread_mutex_unlock(lock);
    return status;
}

/* A vote among paired trials, which an interrupt cannot sway. */
static pmr_status microlog_wins(struct experiment *experiment, size_t dirty_lines, bool *wins) {
    const pmr_pages *pages = experiment->pages;
    memset(experiment->dirty, 0, bitmap_words(pages) * WORD);
    for (size_t index = 0; index < dirty_lines; index++) {
        size_t line = index * pages->lines / dirty_lines;
        experiment->dirty[line / 64] |= UINT64_C(1) << line % 64;
    }
    int votes = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        uint64_t logged, copied;
        TRY(time_write(experiment, true, &logged));
        TRY(time_write(experiment, false, &copied));
        votes += logged < copied;
    }
    *wins = votes > TRIALS / 2;
    return PMR_OK;
}

static pmr_status bisect(struct experiment *experiment) {
    size_t winning = 0, losing = experiment->pages->lines + 1;
    while (losing - winning > 1) {
        size_t middle = (winning + losing) / 2;
        bool wins;
        TRY(microlog_wins(experiment, middle, &wins));
        *(wins ? &winning : &losing) = middle;
    }
    pmr_pages_set_threshold(experiment->pages, winning);
    return PMR_OK;
}

pmr_status pmr_pages_calibrate(pmr_pages *pages) {
    if (!pages)
        return PMR_ERR_ARGUMENT;
    struct experiment experiment = {pages, malloc(pages->config.page_size),
                                    malloc(pages->bitmap_size), 0};
    pmr_status status =
        experiment.data && experiment.dirty ? bisect(&experiment) : PMR_ERR_NO_MEMORY;
    free(experiment.data);
    free(experiment.dirty);
    return status;
}
