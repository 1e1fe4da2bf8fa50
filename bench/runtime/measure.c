#include "measure.h"

#include <unistd.h>

static const struct {
    const char *name, *usage;
    int arguments;
    void (*run)(const char *path, char **arguments);
} commands[] = {
    {"append", "METHOD LENGTH COUNT", 3, measure_append},
    {"latency", "METHOD LENGTH COUNT SECONDS", 4, measure_latency},
    {"pages", "PAGES BUFFERS COUNT METHOD:LINES:THREADS...", 4, measure_pages},
    {"cells", "KIND SIZE CELLS COUNT", 4, measure_cells},
};

void *allocate(size_t size) {
    void *memory = aligned_alloc(4096, (size + 4095) / 4096 * 4096);
    require(memory, "aligned_alloc");
    return memset(memory, 0x5a, size);
}

pmr_pool *new_pool(const char *path, size_t size) {
    pmr_pool *pool;
    check(pmr_pool_create(path, NULL, size, PMR_POOL_PREFAULT, &pool));
    return pool;
}

int main(int argc, char **argv) {
    const size_t count = sizeof commands / sizeof *commands;
    for (size_t index = 0; index < count; index++) {
        if (argc >= 3 + commands[index].arguments && strcmp(argv[1], commands[index].name) == 0) {
            commands[index].run(argv[2], argv + 3);
            puts("");
            return unlink(argv[2]) != 0;
        }
    }
    for (size_t index = 0; index < count; index++)
        fprintf(stderr, "usage: %s %s FILE %s\n", argv[0], commands[index].name,
                commands[index].usage);
    return 2;
}
