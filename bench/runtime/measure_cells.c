#include "measure.h"

enum operation { WRITE, READ, DEPENDENT_READ };

static double time_cells(pmr_cells *cells, enum operation operation, bool random, size_t count) {
    static uint64_t state = 1;
    static size_t next;
    pmr_cells_config config = pmr_cells_get_config(cells);
    uint32_t value[PMR_CELL_LIMIT / 4];
    fill_random(value, config.value_size, &state);
    /* The first piece of every value is zero, but the processor has to wait to learn that. */
    value[0] = 0;

    double start = busy_ns();
    for (size_t done = 0; done < count; done++) {
        next = random ? random_below(&state, config.count) : next + 1 < config.count ? next + 1 : 0;
        if (operation == DEPENDENT_READ)
            next += value[0];
        check(operation == WRITE ? pmr_cells_write(cells, next, value, config.value_size)
                                 : pmr_cells_read(cells, next, value, config.value_size));
    }
    return (busy_ns() - start) / count;
}

/* Prints the nanoseconds per write, read and dependent read: in sequence, and then at random. */
void measure_cells(const char *path, char **arguments) {
    pmr_cells_config config = {cells_named(arguments[0]), number(arguments[1]),
                               number(arguments[2]), 0};
    size_t count = number(arguments[3]);
    /* As in the paper, the log is long enough never to be truncated. */
    config.log_entries = 2 * count;
    pmr_cells *cells;
    check(pmr_cells_create(new_pool(path, pmr_cells_region_size(&config)), 0, &config, &cells));
    for (int random = 0; random < 2; random++)
        for (enum operation operation = WRITE; operation <= DEPENDENT_READ; operation++)
            printf("%.2f ", time_cells(cells, operation, random, count));
}
