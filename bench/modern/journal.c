/* A circular journal of records from 256 B to 4 KiB, written with memcpy, clwb and sfence.
 * Usage: journal POOL RECORDS ALIGNMENT
 *
 * Records are padded to ALIGNMENT bytes. With 64, no two share a cache line. An append makes the
 * record durable, and then the journal's new end. A run goes on where the last one stopped. */
#include <err.h>
#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "timed.h"

enum { SHORTEST = 256, LONGEST = 4096, CAPACITY = 128 << 20 };

struct journal {
    uint64_t end; /* bytes ever appended */
    _Alignas(LINE) unsigned char ring[CAPACITY];
};

struct record {
    uint64_t position, length;
    unsigned char body[LONGEST - 2 * sizeof(uint64_t)];
};

#ifdef PERSISTENT_CACHES

static void flush(__attribute__((unused)) void *start, __attribute__((unused)) size_t bytes) {}

static void fence(void) { __asm__ volatile("" : : : "memory"); }

#else

static void flush(void *start, size_t bytes) {
    char *end = (char *)start + bytes;
    for (char *line = (char *)((uintptr_t)start & -LINE); line < end; line += LINE)
        _mm_clwb(line);
}

static void fence(void) { _mm_sfence(); }

#endif

#ifdef UNORDERED_COPIES

__attribute__((target("avx512f"))) static void stream_64(char *to, const char *from, size_t bytes) {
    for (size_t i = 0; i < bytes; i += 64)
        _mm512_stream_si512((void *)(to + i), _mm512_loadu_si512(from + i));
}

/* Every CPU that has clwb has AVX. */
__attribute__((target("avx"))) static void stream_32(char *to, const char *from, size_t bytes) {
    for (size_t i = 0; i < bytes; i += 32)
        _mm256_stream_si256((void *)(to + i), _mm256_loadu_si256((const void *)(from + i)));
}

/* The partial lines are stored first, so that their misses overlap the streaming. */
static void copy_and_flush(void *target, const void *source, size_t bytes) {
    char *to = target;
    const char *from = source;
    size_t head = -(uintptr_t)to % LINE, tail = (bytes - head) % LINE, rest = bytes - tail;
    if (head)
        memcpy(to, from, head);
    if (tail)
        memcpy(to + rest, from + rest, tail);
    (__builtin_cpu_supports("avx512f") ? stream_64 : stream_32)(to + head, from + head,
                                                                rest - head);
    if (head)
        flush(to, 1);
    if (tail)
        flush(to + rest, 1);
}

#else

static void copy_and_flush(void *target, const void *source, size_t bytes) {
    memcpy(target, source, bytes);
    flush(target, bytes);
}

#endif

/* Where a record goes: at `end`, unless it would wrap. */
static uint64_t place_for(uint64_t end, size_t bytes, size_t alignment) {
    end += -end & (alignment - 1);
    return end % CAPACITY + bytes > CAPACITY ? end + -end % CAPACITY : end;
}

__attribute__((noinline)) static void append(struct journal *journal, struct record *record,
                                             size_t alignment) {
    record->position = place_for(journal->end, record->length, alignment);
    copy_and_flush(journal->ring + record->position % CAPACITY, record, record->length);
    fence();
    journal->end = record->position + record->length;
    flush(&journal->end, sizeof journal->end);
    fence();
}

static size_t next_length(uint64_t *random, size_t alignment) {
    size_t bytes = SHORTEST + next_random(random) % (LONGEST - SHORTEST + 1);
    return bytes + (-bytes & (alignment - 1));
}

static void check(const struct journal *journal, struct record *record, uint64_t end, long count,
                  size_t alignment) {
    for (uint64_t random = 0; count > 0; count--) {
        record->length = next_length(&random, alignment);
        record->position = place_for(end, record->length, alignment);
        if (memcmp(journal->ring + record->position % CAPACITY, record, record->length) != 0)
            errx(1, "the record at %lu is wrong", record->position);
        end = record->position + record->length;
    }
    if (journal->end != end)
        errx(1, "the journal's end is wrong");
}

int main(int argc, char **argv) {
    long count = argc == 4 ? atol(argv[2]) : 0, alignment = argc == 4 ? atol(argv[3]) : 0;
    if (count < 1 || count >= CAPACITY / LONGEST || (alignment != 8 && alignment != LINE))
        errx(2, "usage: journal POOL RECORDS 8|64, with under %d records", CAPACITY / LONGEST);
    struct pool pool;
    const char *error = pool_open(argv[1], sizeof(struct journal), &pool);
    if (error || pool.bytes != sizeof(struct journal))
        errx(2, "%s: %s", argv[1], error ? error : "not a journal");
    pool_prefault(pool);
    struct journal *journal = (struct journal *)pool.base;
    uint64_t first = journal->end, random = 0;
    static _Alignas(LINE) struct record record;
    fill_randomly(record.body, sizeof record.body, first);

    double started = cpu_seconds();
    for (long i = 0; i < count; i++) {
        record.length = next_length(&random, alignment);
        append(journal, &record, alignment);
    }
    print_rate(count, started);
    check(journal, &record, first, count, alignment);
    pool_close(pool);
    return 0;
}
