/* damage_fuzzer POOL SEED: damages the pool again and again. Opening it must either work, and give
 * something usable, or name an error and leave the file as it was. Prints how often each happened.
 */
#include "common.h"
#include "words.h"

#include <fcntl.h>
#include <unistd.h>

enum { FILE_SIZE = 4096 + 8192, ROUNDS = 1500 };

static char buffer[1 << 20];

static pmr_status use_log(pmr_pool *pool) {
    pmr_log *log;
    pmr_status opened = pmr_log_open(pool, 0, &log);
    if (opened == PMR_OK) {
        size_t cursor = 0, length;
        while (pmr_log_next(log, &cursor, buffer, sizeof buffer, &length) == PMR_OK)
            continue;
        if (cursor != pmr_log_used(log))
            fail("log", "an entry that recovery accepted cannot be read");
        check(pmr_log_truncate(log));
        check(pmr_log_append(log, "", 0));
    }
    pmr_log_close(log);
    return opened;
}

static pmr_status use_pages(pmr_pool *pool) {
    pmr_pages *pages;
    pmr_status opened = pmr_pages_open(pool, 0, &pages);
    for (size_t page = 0; pages && page < pmr_pages_get_config(pages).page_count; page++) {
        check(pmr_pages_read(pages, page, buffer, pmr_pages_get_config(pages).page_size));
        check(pmr_pages_write(pages, page, buffer, pmr_pages_get_config(pages).page_size));
    }
    pmr_pages_close(pages);
    return opened;
}

static pmr_status use_cells(pmr_pool *pool) {
    pmr_cells *cells;
    pmr_status opened = pmr_cells_open(pool, 0, &cells);
    for (size_t index = 0; cells && index < pmr_cells_get_config(cells).count; index++) {
        check(pmr_cells_read(cells, index, buffer, pmr_cells_get_config(cells).value_size));
        check(pmr_cells_write(cells, index, buffer, pmr_cells_get_config(cells).value_size));
    }
    pmr_cells_close(cells);
    return opened;
}

static pmr_status use(const char *path) {
    pmr_pool *pool;
    pmr_status status = pmr_pool_open(path, NULL, PMR_POOL_ASSUME_PM, &pool);
    if (status == PMR_OK && (status = use_log(pool)) == PMR_ERR_FOREIGN &&
        (status = use_pages(pool)) == PMR_ERR_FOREIGN)
        status = use_cells(pool);
    check(pmr_pool_close(pool));
    return status;
}

static void damage(uint64_t *words, uint64_t *random) {
    /* Mostly the first words of lines, and the two headers, where the structure is. */
    size_t line =
        random_below(random, 8) ? 64 + random_below(random, 1 << random_below(random, 8)) : 0;
    uint64_t *start = words + line * 8;
    uint64_t *word = start + (line > 64 && random_below(random, 2) ? 0 : random_below(random, 8));
    uint64_t small = random_below(random, 1u << random_below(random, 32));
    const uint64_t choices[] = {0,      *word ^ UINT64_C(1) << random_below(random, 64),
                                small,  seal(small),
                                -small, seal(unseal(*word) ^ small)};
    *word = choices[random_below(random, 6)];
    /* With a right checksum, the checks behind it are reached too. */
    if (line <= 64 && random_below(random, 4))
        start[7] = checksum(start, 56);
}

int main(int argc, char **argv) {
    static uint64_t original[FILE_SIZE / 8], damaged[FILE_SIZE / 8], after[FILE_SIZE / 8];
    int fd = argc == 3 ? open(argv[1], O_RDWR) : -1, refused = 0;
    if (read(fd, original, FILE_SIZE) != FILE_SIZE)
        fail("usage", "damage_fuzzer POOL SEED");
    uint64_t random = atoi(argv[2]);
    for (int round = 0; round < ROUNDS; round++) {
        memcpy(damaged, original, FILE_SIZE);
        for (size_t count = 1 + random_below(&random, 3); count--;)
            damage(damaged, &random);
        if (pwrite(fd, damaged, FILE_SIZE, 0) != FILE_SIZE)
            fail(argv[1], "cannot write");
        pmr_status status = use(argv[1]);
        if (status == PMR_OK)
            continue;
        refused++;
        if (pread(fd, after, FILE_SIZE, 0) != FILE_SIZE || memcmp(after, damaged, FILE_SIZE) != 0)
            fail(pmr_status_name(status), "a refused file was changed");
    }
    printf("%d %d\n", ROUNDS - refused, refused);
}
