/* A store of 1 KiB values on libpmem.
 * Usage: store POOL OPERATIONS PERCENT_OF_GETS
 *
 * A put writes its value to the spare block, and then points the key's entry at it. The old block
 * becomes the spare one, which recovery finds as the only one that no entry names. */
#include <err.h>
#include <libpmem.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "timed.h"

enum { KEYS = 1 << 17, VALUE_BYTES = 1024 };

struct value {
    uint64_t stamp;
    unsigned char rest[VALUE_BYTES - sizeof(uint64_t)];
};

struct layout {
    uint32_t block_of[KEYS];
    struct value blocks[KEYS + 1];
    uint64_t runs; /* 0 until the entries are set up */
};

struct store {
    struct layout *pool;
    uint32_t spare;
};

static struct store open_store(const char *path) {
    int is_pmem;
    struct layout *pool = pmem_map_file(path, sizeof *pool, PMEM_FILE_CREATE, 0666, NULL, &is_pmem);
    if (!pool || !is_pmem)
        errx(2, "%s: %s", path, pool ? "not PM: set PMEM_IS_PMEM_FORCE=1" : pmem_errormsg());
    madvise(pool, sizeof *pool, MADV_POPULATE_WRITE);
    if (pool->runs == 0) {
        for (uint32_t key = 0; key < KEYS; key++)
            pool->block_of[key] = key;
        pmem_persist(pool->block_of, sizeof pool->block_of);
    }
    pool->runs++;
    pmem_persist(&pool->runs, sizeof pool->runs);
    uint32_t spare = KEYS;
    for (uint32_t key = 0; key < KEYS; key++)
        spare ^= key ^ pool->block_of[key];
    return (struct store){pool, spare};
}

/* As in a library, the size is not known to the compiler. */
__attribute__((noipa)) static void put(struct store *store, uint32_t key, const void *value,
                                       size_t bytes) {
    struct value *block = &store->pool->blocks[store->spare];
    uint32_t *entry = &store->pool->block_of[key], old = *entry;
#ifdef UNORDERED_COPIES
    pmem_memcpy(block, value, bytes, PMEM_F_MEM_NONTEMPORAL);
#else
    memcpy(block, value, bytes);
    pmem_persist(block, bytes);
#endif
    *entry = store->spare;
    pmem_persist(entry, sizeof *entry);
    store->spare = old;
}

__attribute__((noipa)) static void get(const struct store *store, uint32_t key, void *value,
                                       size_t bytes) {
    memcpy(value, &store->pool->blocks[store->pool->block_of[key]], bytes);
}

/* The stamp of each key's last put, or 0. */
static uint64_t stamps[KEYS];

static void check(const struct store *store, struct value *expected) {
    for (uint32_t key = 0; key < KEYS; key++) {
        struct value found;
        if (!(expected->stamp = stamps[key]))
            continue;
        get(store, key, &found, sizeof found);
        if (memcmp(&found, expected, sizeof found) != 0)
            errx(1, "the value of key %u is wrong", key);
    }
}

int main(int argc, char **argv) {
    long count = argc == 4 ? atol(argv[2]) : 0;
    if (count < 1)
        errx(2, "usage: store POOL OPERATIONS PERCENT_OF_GETS");
    uint32_t gets = atoi(argv[3]);
    struct store store = open_store(argv[1]);
    static _Alignas(LINE) struct value written, read;
    /* Other keys than the last run's, whose values may still be in the cache. */
    uint64_t random = store.pool->runs;
    fill_randomly(written.rest, sizeof written.rest, random);
    memset(stamps, 0, sizeof stamps);

    double started = cpu_seconds();
    for (long i = 1; i <= count; i++) {
        uint32_t key = next_random(&random) % KEYS;
        if (next_random(&random) % 100 < gets) {
            get(&store, key, &read, sizeof read);
        } else {
            written.stamp = stamps[key] = i;
            put(&store, key, &written, sizeof written);
        }
    }
    print_rate(count, started);
    check(&store, &written);
    return pmem_unmap(store.pool, sizeof *store.pool) != 0;
}
