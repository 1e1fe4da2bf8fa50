/* Ways to persist, each timed alone.
 * Usage: shapes POOL
 *
 * For each line `SHAPE OPERATIONS SEED` of its input, it prints how many operations it does in a
 * second of CPU time. EDIT selects the best source edit that is known for Ice Lake, and
 * FENCES_FOR_FLUSHES the one that makes that assumption. */
#include <err.h>
#include <immintrin.h>
#include <libpmem.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "timed.h"

enum { LINES = 1 << 23, WORDS = LINE / sizeof(long), HOT_LINES = 256, SPARE_BYTES = 4096 };

#ifdef EDIT
#define FETCH(address) __builtin_prefetch(address, 1)
#else
#define FETCH(address) (void)0
#endif
#define SHAPE __attribute__((noipa)) static void

typedef void shape_function(long *pool, long line, long value);

/* A store to a cold line that nothing has read. */
SHAPE blind(long *pool, long line, long value) {
    FETCH(pool + WORDS * line);
    pool[WORDS * line] = value;
    _mm_clwb(pool + WORDS * line);
    _mm_sfence();
}

SHAPE redo(long *pool, long line, long value) {
    long *entry = pool + WORDS * (value & 63);
    entry[0] = line;
    entry[1] = value;
    _mm_clwb(entry);
    _mm_sfence();
    blind(pool, line, value);
}

static volatile long record_size = 128, small_size = 48;

SHAPE copy(long *pool, long line, long value) {
    long record[32] = {value}, size = record_size;
    char *to = (char *)(pool + WORDS * line);
    for (long at = 0; at < size; at += LINE)
        FETCH(to + at);
    memcpy(to, record, size);
    for (long at = 0; at < size; at += LINE)
        _mm_clwb(to + at);
    _mm_sfence();
}

/* Nothing reads the line again, so the original is already the best form. */
SHAPE unfenced(long *pool, long line, long value) {
    pool[WORDS * line] = value;
    _mm_clflush(pool + WORDS * line);
}

/* The next call reads the line that this one evicts. */
SHAPE counter(long *pool, __attribute__((unused)) long line, long value) {
    pool[0] += value;
#ifdef EDIT
    _mm_sfence();
    _mm_clwb(pool);
    _mm_sfence();
#else
    _mm_clflush(pool);
#endif
}

/* The lines are in the cache, so there is nothing to gain. */
SHAPE hot(long *pool, long line, long value) {
    long *word = pool + WORDS * (line % HOT_LINES);
    *word = value;
    _mm_clwb(word);
    _mm_sfence();
}

SHAPE four_lines(long *pool, long line, long value) {
    long *node = pool + WORDS * line;
    for (int n = 0; n < 4; n++)
        FETCH(node + WORDS * n);
    for (int n = 0; n < 4; n++)
        node[WORDS * n] = value;
    for (int n = 0; n < 4; n++)
        _mm_clwb(node + WORDS * n);
    _mm_sfence();
}

static volatile long found;

/* A cached look-up, with an update once in 4,096 calls. The look-ups must not pay for it. */
SHAPE read_mostly(long *pool, long line, long value) {
    if (value % 4096) {
        found = pool[WORDS * (line % HOT_LINES)];
        return;
    }
    FETCH(pool + WORDS * line);
    pool[WORDS * line] = value;
    _mm_clwb(pool + WORDS * line);
    _mm_sfence();
}

SHAPE libpmem_word(long *pool, long line, long value) {
    FETCH(pool + WORDS * line);
    pool[WORDS * line] = value;
    pmem_persist(pool + WORDS * line, sizeof value);
}

SHAPE libpmem_value(long *pool, long line, long value) {
    long record[WORDS] = {value};
    FETCH(pool + WORDS * line);
    pmem_memcpy_persist(pool + WORDS * line, record, small_size);
}

/* As the older research indexes persist. */
static inline void persist_in_order(void *address) {
#if defined FENCES_FOR_FLUSHES
    _mm_sfence();
    _mm_clwb(address);
    _mm_sfence();
#elif defined EDIT
    _mm_sfence();
    __asm__ volatile("lock orl $0, (%%rsp)" : : : "memory", "cc");
    _mm_clwb(address);
    _mm_sfence();
#else
    _mm_mfence();
    _mm_clflush(address);
    _mm_mfence();
#endif
}

SHAPE legacy_redo(long *pool, long line, long value) {
    long *entry = pool + WORDS * (value & 63), *word = pool + WORDS * line;
    FETCH(word);
    entry[0] = line;
    entry[1] = value;
    persist_in_order(entry);
    *word = value;
    persist_in_order(word);
}

enum { FANOUT = 256, LEAF_LINES = 4 };

/* A radix tree of two levels, whose inner nodes are in DRAM. */
static struct leaf_group {
    _Alignas(LINE) int lock;
    long first_line;
} groups[FANOUT], *root[FANOUT];

/* An insert locks a group of leaves, writes an entry, and then counts it in the leaf's header. */
SHAPE tree(long *pool, long line, long value) {
    struct leaf_group *group = root[line % FANOUT];
    while (__atomic_exchange_n(&group->lock, 1, __ATOMIC_ACQUIRE))
        _mm_pause();
    long *leaf = pool + WORDS * (group->first_line + (line / FANOUT & -LEAF_LINES));
    long count = leaf[0], *entry = leaf + WORDS + (unsigned long)count % (WORDS * (LEAF_LINES - 1));
    FETCH(entry);
    *entry = value;
    persist_in_order(entry);
    leaf[0] = count + 1;
    persist_in_order(leaf);
    __atomic_store_n(&group->lock, 0, __ATOMIC_RELEASE);
}

static const struct shape {
    const char *name;
    shape_function *function;
    int threads;
} SHAPES[] = {
    {"blind", blind, 1},
    {"redo", redo, 1},
    {"copy", copy, 1},
    {"unfenced", unfenced, 1},
    {"counter", counter, 1},
    {"hot", hot, 1},
    {"four-lines", four_lines, 1},
    {"read-mostly", read_mostly, 1},
    {"libpmem-word", libpmem_word, 1},
    {"libpmem-value", libpmem_value, 1},
    {"legacy-redo", legacy_redo, 1},
    {"tree", tree, 2},
};

struct job {
    shape_function *function;
    long *pool, count;
    uint64_t random;
    double seconds;
};

static void *work(void *argument) {
    struct job *job = argument;
    shape_function *function = job->function;
    long *pool = job->pool, count = job->count;
    uint64_t random = job->random;
    double started = cpu_seconds();
    for (long i = 0; i < count; i++)
        function(pool, next_random(&random) % LINES, i);
    job->seconds = cpu_seconds() - started;
    return NULL;
}

static const struct shape *shape_named(const char *name) {
    for (size_t n = 0; n < sizeof SHAPES / sizeof *SHAPES; n++)
        if (strcmp(SHAPES[n].name, name) == 0)
            return &SHAPES[n];
    errx(2, "there is no shape %s", name);
}

static double rate(const struct shape *shape, long *pool, long count, uint64_t seed) {
    struct job first = {shape->function, pool, count, seed, 0}, second = first;
    second.random = ~seed;
    pthread_t thread;
    if (shape->threads == 2 && pthread_create(&thread, NULL, work, &second) != 0)
        errx(2, "cannot start a thread");
    work(&first);
    if (shape->threads == 2)
        pthread_join(thread, NULL);
    return shape->threads * count / (first.seconds + second.seconds);
}

int main(int argc, char **argv) {
    if (argc != 2)
        errx(2, "usage: shapes POOL");
    const size_t bytes = (size_t)LINES * LINE + SPARE_BYTES;
    long *pool = pmem_map_file(argv[1], bytes, PMEM_FILE_CREATE, 0666, NULL, NULL);
    if (!pool)
        errx(2, "%s: %s", argv[1], pmem_errormsg());
    madvise(pool, bytes, MADV_POPULATE_WRITE);
    for (long n = 0; n < FANOUT; n++) {
        groups[n].first_line = n * (LINES / FANOUT);
        root[n] = &groups[n];
    }
    char name[32];
    for (long count, seed; scanf("%31s %ld %ld", name, &count, &seed) == 3; fflush(stdout))
        printf("%.0f\n", rate(shape_named(name), pool, count, seed));
    return pmem_unmap(pool, bytes) != 0;
}
