#include "testing.h"

enum { LINES = 70, SIZE = LINES * PMR_LINE, COUNT = 7 };

static pmr_pool *pool;
static pmr_pages *pages;
static char model[COUNT][SIZE];

static void start(pmr_pages_config config) {
    memset(model, 0, sizeof model);
    OK(pmr_pages_create(pool = fresh_pool(pmr_pages_region_size(&config)), 0, &config, &pages));
}

static void finish(void) {
    pmr_pages_close(pages);
    OK(pmr_pool_close(pool));
}

static void reopen_and_compare(void) {
    pmr_pages_close(pages);
    OK(pmr_pages_open(pool, 0, &pages));
    pmr_pages_config config = pmr_pages_get_config(pages);
    char actual[SIZE];
    for (size_t page = 0; page < config.page_count; page++) {
        OK(pmr_pages_read(pages, page, actual, config.page_size));
        EXPECT(memcmp(actual, model[page], config.page_size) == 0);
    }
}

static void change_at_random(size_t page, uint64_t *random) {
    pmr_pages_method method = random_below(random, 3);
    uint64_t dirty[2] = {0};
    char data[SIZE];
    /* Only the hybrid may read the clean lines. */
    method == PMR_PAGES_HYBRID ? memcpy(data, model[page], SIZE) : memset(data, 0xdd, SIZE);
    for (size_t marks = random_below(random, 1 << random_below(random, 10)); marks--;) {
        size_t line = random_below(random, LINES);
        dirty[line / 64] |= UINT64_C(1) << line % 64;
        memset(model[page] + line * PMR_LINE, next_random(random), PMR_LINE);
        memcpy(data + line * PMR_LINE, model[page] + line * PMR_LINE, PMR_LINE);
    }
    OK(pmr_pages_update(pages, page, data, SIZE, dirty, method));
}

static void mix_methods(void) {
    uint64_t random = 1;
    for (int round = 0; round < 100; round++) {
        change_at_random(random_below(&random, COUNT), &random);
        if (round % 9 == 0)
            reopen_and_compare();
    }
}

CASE(methods_mix_freely) {
    start((pmr_pages_config){SIZE, COUNT, 3});
    with_each_cpu(mix_methods);
    finish();
}

static void *change_own_page(void *thread) {
    uint64_t random = (uintptr_t)thread;
    for (int round = 0; round < 1000; round++)
        change_at_random((uintptr_t)thread, &random);
    return NULL;
}

static void *contend_for_one_page(void *thread) {
    char data[SIZE];
    for (int round = 0; round < 1000; round++) {
        OK(pmr_pages_write(pages, 0, memset(data, (int)(uintptr_t)thread, SIZE), SIZE));
        OK(pmr_pages_read(pages, 0, data, SIZE));
        EXPECT(memcmp(data, data + 1, SIZE - 1) == 0);
    }
    return NULL;
}

CASE(threads_flush_at_once) {
    start((pmr_pages_config){SIZE, COUNT, 3});
    run_threads(change_own_page, COUNT);
    reopen_and_compare();
    run_threads(contend_for_one_page, 3);
    finish();
}

CASE(barriers_are_the_papers) {
    start((pmr_pages_config){SIZE, COUNT, 0});
    const uint64_t none[2] = {0}, two[2] = {1, 1}, three[2] = {3, 1};
    EXPECT_BARRIERS(2, pmr_pages_write(pages, 0, model[0], SIZE));
    EXPECT_BARRIERS(2, pmr_pages_update(pages, 0, model[0], SIZE, two, PMR_PAGES_COW));
    EXPECT_BARRIERS(4, pmr_pages_update(pages, 0, model[0], SIZE, two, PMR_PAGES_MICROLOG));
    pmr_pages_set_threshold(pages, 2);
    EXPECT_BARRIERS(4, pmr_pages_update(pages, 0, model[0], SIZE, two, PMR_PAGES_HYBRID));
    EXPECT_BARRIERS(2, pmr_pages_update(pages, 0, model[0], SIZE, three, PMR_PAGES_HYBRID));
    EXPECT_BARRIERS(0, pmr_pages_update(pages, 0, model[0], SIZE, none, PMR_PAGES_HYBRID));
    finish();
}

CASE(calibration_sets_a_threshold_and_keeps_the_pages) {
    start((pmr_pages_config){SIZE, COUNT, 0});
    mix_methods();
    pmr_pages_set_threshold(pages, SIZE_MAX);
    OK(pmr_pages_calibrate(pages));
    EXPECT(pmr_pages_threshold(pages) <= LINES);
    reopen_and_compare();
    finish();
}

CASE(version_numbers_wrap) {
    start((pmr_pages_config){PMR_LINE, 1, 0});
    for (int version = 1; version < (1 << 20) + 3; version++) {
        OK(pmr_pages_write(pages, 0, memcpy(model[0], &version, sizeof version), PMR_LINE));
        if (version > (1 << 20) - 3)
            reopen_and_compare();
    }
    finish();
}

CASE(wrong_sizes_and_damage_are_named) {
    EXPECT(pmr_pages_region_size(&(pmr_pages_config){100, 1, 0}) == 0);
    EXPECT(pmr_pages_region_size(&(pmr_pages_config){4096, SIZE_MAX, 0}) == 0);
    start((pmr_pages_config){SIZE, COUNT, 0});
    FAILS(PMR_ERR_SIZE, pmr_pages_write(pages, 0, model[0], SIZE - 1));
    FAILS(PMR_ERR_ARGUMENT, pmr_pages_read(pages, COUNT, model[0], SIZE));
    const uint64_t past_the_end[2] = {0, 1 << (LINES - 64)};
    FAILS(PMR_ERR_ARGUMENT, pmr_pages_update(pages, 0, model[0], SIZE, past_the_end, 0));
    pmr_pages_close(pages);
    memset((char *)pmr_pool_data(pool) + PMR_LINE, 0, 8);
    FAILS(PMR_ERR_DAMAGED, pmr_pages_open(pool, 0, &pages));
    finish();
}
