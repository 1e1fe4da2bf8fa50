/* One record in a libpmemobj pool. Its key and value share a line, so the pool itself needs only
 * one of their flushes; a replica needs both. */
#include <libpmemobj.h>
#include <stdint.h>
#include <stdio.h>

struct record {
    long key, value, unused[6], done;
};

int main(int argc, char **argv) {
    PMEMobjpool *pool = argc > 1 ? pmemobj_open(argv[1], NULL) : NULL;
    if (!pool)
        return 2;
    uintptr_t root = (uintptr_t)pmemobj_direct(pmemobj_root(pool, 256));
    struct record *record = (struct record *)((root + 63) & -64);
    for (char line[32]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        if (*line == 's') {
            record->key = 11;
            record->value = 22;
            pmemobj_flush(pool, &record->key, 8);
            pmemobj_flush(pool, &record->value, 8);
            pmemobj_drain(pool);
            pmemobj_drain(pool);
            record->done = 1;
            pmemobj_persist(pool, &record->done, 8);
            puts("ok");
        } else if (record->done)
            printf("key %ld value %ld\n", record->key, record->value);
        else
            puts("empty");
    }
    pmemobj_close(pool);
}
