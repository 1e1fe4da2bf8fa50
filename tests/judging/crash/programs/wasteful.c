/* A log with more flushes and fences than it needs: wasteful append|rare|broken|check POOL.
 * The comments name the sites for the tests. */
#include "pool.h"

enum { ENTRIES = 4 };

struct log {
    uint64_t count;
    struct {
        _Alignas(64) uint64_t key;
        uint64_t value;
    } entries[];
};

static int check(struct log *log) {
    if (log->count < acknowledged())
        return reject("an acknowledged entry is missing");
    for (uint64_t i = 0; i < log->count; i++)
        if (log->entries[i].key != i + 1 || log->entries[i].value != i + 100)
            return reject("an entry is incomplete");
    return 0;
}

static __attribute__((noinline)) void append(struct log *log) {
    uint64_t i = log->count;
    store(&log->entries[i].key, i + 1);
    clflush(&log->entries[i].key); /* key flush */
    sfence();                      /* key fence */
    store(&log->entries[i].value, i + 100);
    clflush(&log->entries[i].value); /* value flush */
    mfence();                        /* value fence */
    store(&log->count, i + 1);
    clflush(&log->count); /* count flush */
    sfence();             /* count fence */
}

static __attribute__((noinline)) void append_rarely(struct log *log, int broken) {
    uint64_t i = log->count;
    store(&log->entries[i].key, i + 1);
    store(&log->entries[i].value, i + 100);
    if (!broken)
        clwb(&log->entries[i]); /* rare entry flush */
    sfence();                   /* rare entry fence */
    store(&log->count, i + 1);
    clwb(&log->count); /* rare count flush */
    sfence();          /* rare count fence */
    store(&log->entries[ENTRIES].key, i + 1);
    clwb(&log->entries[ENTRIES]); /* rare statistics flush */
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 9;
    struct log *log = map_pool(argv[2]);
    if (!strcmp(argv[1], "check"))
        return check(log);
    while (log->count < ENTRIES) {
        if (!strcmp(argv[1], "append"))
            append(log);
        else
            append_rarely(log, !strcmp(argv[1], "broken"));
        acknowledge();
    }
    return 0;
}
