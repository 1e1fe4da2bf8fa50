#include "testing.h"

enum { COUNT = 4 };

static pmr_pool *pool;
static pmr_cells *cells;
static size_t size;
static char model[COUNT][PMR_CELL_LIMIT];

static void start(pmr_cells_kind kind, size_t value_size) {
    pmr_cells_config config = {kind, size = value_size, COUNT, 5};
    memset(model, 0, sizeof model);
    OK(pmr_cells_create(pool = fresh_pool(pmr_cells_region_size(&config)), 0, &config, &cells));
}

static void finish(void) {
    pmr_cells_close(cells);
    OK(pmr_pool_close(pool));
}

static pmr_status write_random(size_t index, uint64_t *random) {
    fill_random(model[index], size, random);
    return pmr_cells_write(cells, index, model[index], size);
}

static void reopen_and_compare(void) {
    pmr_cells_close(cells);
    OK(pmr_cells_open(pool, 0, &cells));
    char *actual = malloc(size);
    for (size_t index = 0; index < COUNT; index++) {
        OK(pmr_cells_read(cells, index, actual, size));
        EXPECT(memcmp(actual, model[index], size) == 0);
    }
    free(actual);
}

/* It first reads what the previous choice of instructions wrote. */
static void compare_then_write(void) {
    static uint64_t random;
    reopen_and_compare();
    for (int round = 0; round < 3; round++)
        OK(write_random(random_below(&random, COUNT), &random));
}

CASE(values_of_every_size_survive) {
    const size_t sizes[] = {4, 12, 16, 20, 32, 64, 112, 116, 252, PMR_CELL_LIMIT};
    for (pmr_cells_kind kind = 0; kind <= PMR_CELLS_LOG; kind++) {
        for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
            start(kind, sizes[index]);
            with_each_cpu(compare_then_write);
            finish();
        }
    }
}

CASE(barriers_are_the_papers) {
    for (pmr_cells_kind kind = 0; kind <= PMR_CELLS_LOG; kind++) {
        for (size_t value_size = 16; value_size <= 256; value_size *= 2) {
            start(kind, value_size);
            for (uint64_t round = 0; round < 5; round++)
                EXPECT_BARRIERS(kind == PMR_CELLS_FAM ? 1 : 2, write_random(0, &(uint64_t){round}));
            finish();
        }
    }
}

enum { BLOCKS = 5, ALL = (1 << BLOCKS) - 1 };

static void mix(uint64_t *cell, const uint64_t *old, const uint64_t *new, int arrived) {
    for (int block = 0; block < BLOCKS; block++)
        cell[block] = arrived >> block & 1 ? new[block] : old[block];
}

CASE(fam_recovers_every_tear_of_a_write_and_of_its_recovery) {
    start(PMR_CELLS_FAM, 16);
    uint64_t *cell = (uint64_t *)pmr_pool_data(pool) + 8, random = 1;
    uint64_t old[BLOCKS], new[BLOCKS], torn[BLOCKS], recovered[BLOCKS];
    for (int version = 0; version < 9; version++) {
        char value[16];
        fill_random(value, sizeof value, &random);
        memcpy(old, cell, sizeof old);
        OK(pmr_cells_write(cells, 0, value, sizeof value));
        memcpy(new, cell, sizeof new);
        for (int arrived = 0; arrived < ALL; arrived++) {
            mix(torn, old, new, arrived);
            memcpy(cell, torn, sizeof torn);
            reopen_and_compare();
            memcpy(recovered, cell, sizeof recovered);
            for (int undone = 0; undone <= ALL; undone++) {
                mix(cell, torn, recovered, undone);
                reopen_and_compare();
            }
        }
        OK(write_random(0, &random));
    }
    finish();
}

static void *write_own_cell(void *thread) {
    uint64_t random = (uintptr_t)thread;
    for (int round = 0; round < 2000; round++)
        OK(write_random((uintptr_t)thread, &random));
    return NULL;
}

CASE(threads_write_different_cells) {
    for (pmr_cells_kind kind = 0; kind <= PMR_CELLS_LOG; kind++) {
        start(kind, 32);
        run_threads(write_own_cell, COUNT);
        reopen_and_compare();
        finish();
    }
}

CASE(wrong_sizes_and_damage_are_named) {
    EXPECT(pmr_cells_region_size(&(pmr_cells_config){PMR_CELLS_FAM, 18, 1, 0}) == 0);
    EXPECT(pmr_cells_region_size(&(pmr_cells_config){PMR_CELLS_LOG, 16, 1, SIZE_MAX}) == 0);
    for (pmr_cells_kind kind = PMR_CELLS_FAM; kind <= PMR_CELLS_COW; kind++) {
        start(kind, 16);
        FAILS(PMR_ERR_SIZE, pmr_cells_write(cells, 0, model[0], 20));
        FAILS(PMR_ERR_ARGUMENT, pmr_cells_read(cells, COUNT, model[0], 16));
        pmr_cells_close(cells);
        ((uint64_t *)pmr_pool_data(pool))[8] = UINT64_C(2) << 62;
        FAILS(PMR_ERR_DAMAGED, pmr_cells_open(pool, 0, &cells));
        finish();
    }
}
