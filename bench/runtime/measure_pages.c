/* Flushing random 16 KiB pages from a buffer pool in DRAM. */
#include "measure.h"

#include <libpmemblk.h>
#include <pthread.h>
#include <unistd.h>

enum { PAGE_SIZE = 16384, LINES = PAGE_SIZE / PMR_LINE, PATTERNS = 64, MAX_THREADS = 64 };

/* The first three are pmr_pages_update()'s; "whole" is copy-on-write with all lines in DRAM. */
static const char *const methods[] = {"hybrid", "cow", "microlog", "whole", "libpmemblk", NULL};
enum { WHOLE = 3, PMEMBLK = 4 };

static pmr_pages *pages;
static PMEMblkpool *blocks;
static char *buffers;
static size_t page_count, buffer_count, flushes;
static int method;
static uint64_t patterns[PATTERNS][LINES / 64];

static void choose_dirty_lines(size_t lines) {
    uint64_t random = 1;
    memset(patterns, 0, sizeof patterns);
    for (int pattern = 0; pattern < PATTERNS; pattern++) {
        for (size_t chosen = 0; chosen < lines;) {
            size_t line = random_below(&random, LINES);
            uint64_t *word = &patterns[pattern][line / 64], bit = UINT64_C(1) << line % 64;
            chosen += !(*word & bit);
            *word |= bit;
        }
    }
}

static void *flush_pages(void *seed) {
    uint64_t random = (uintptr_t)seed;
    for (size_t index = 0; index < flushes; index++) {
        size_t page = random_below(&random, page_count);
        const char *data = buffers + page % buffer_count * PAGE_SIZE;
        if (method == PMEMBLK)
            require(pmemblk_write(blocks, data, page) == 0, "pmemblk_write");
        else if (method == WHOLE)
            check(pmr_pages_write(pages, page, data, PAGE_SIZE));
        else
            check(
                pmr_pages_update(pages, page, data, PAGE_SIZE, patterns[index % PATTERNS], method));
    }
    return NULL;
}

static double time_flushes(size_t threads) {
    static uintptr_t seed;
    pthread_t workers[MAX_THREADS];
    double (*clock_ns)(void) = threads == 1 ? busy_ns : now_ns;
    double start = clock_ns();
    for (size_t index = 0; index < threads; index++)
        require((errno = pthread_create(&workers[index], NULL, flush_pages, (void *)++seed)) == 0,
                "pthread_create");
    for (size_t index = 0; index < threads; index++)
        pthread_join(workers[index], NULL);
    return (clock_ns() - start) / (threads * flushes);
}

static void open_pmemblk(const char *path) {
    char own_path[4096];
    snprintf(own_path, sizeof own_path, "%s.blk", path);
    size_t size = 2 * PMEMBLK_MIN_POOL + page_count * (PAGE_SIZE + 256);
    require((blocks = pmemblk_create(own_path, PAGE_SIZE, size, 0600)), own_path);
    unlink(own_path);
}

/* Prints the nanoseconds per page for each experiment, and then the hybrid's threshold. */
void measure_pages(const char *path, char **arguments) {
    page_count = number(arguments[0]), buffer_count = number(arguments[1]);
    flushes = number(arguments[2]);
    pmr_pages_config config = {PAGE_SIZE, page_count, 0};
    check(pmr_pages_create(new_pool(path, pmr_pages_region_size(&config)), 0, &config, &pages));
    check(pmr_pages_calibrate(pages));
    buffers = allocate(buffer_count * PAGE_SIZE);

    for (char **experiment = arguments + 3; *experiment; experiment++) {
        char name[16];
        size_t lines, threads;
        if (sscanf(*experiment, "%15[a-z]:%zu:%zu", name, &lines, &threads) != 3 || lines > LINES ||
            threads > MAX_THREADS)
            fail(*experiment, "expected METHOD:LINES:THREADS");
        method = choose(name, methods);
        if (method == PMEMBLK && !blocks)
            open_pmemblk(path);
        choose_dirty_lines(lines);
        printf("%.2f ", time_flushes(threads));
    }
    printf("%zu", pmr_pages_threshold(pages));
}
