#include "testing.h"

enum { SIZE = 65536, LONGEST = 1100, FIRST_ENTRY = 2 * PMR_LINE };

#define EACH_CONFIG(config)                                                                        \
    for (pmr_log_config config = {0}; config.kind <= PMR_LOG_DANCING;                              \
         config.kind += config.packed, config.packed = !config.packed)

static pmr_pool *pool;
static pmr_log *log;

static void start(const pmr_log_config *config, size_t size) {
    OK(pmr_log_create(pool = fresh_pool(size), 0, size, config, &log));
}

static void reopen(void) {
    pmr_log_close(log);
    OK(pmr_log_open(pool, 0, &log));
}

static void finish(void) {
    pmr_log_close(log);
    OK(pmr_pool_close(pool));
}

/* Random, all zeros or all ones, and of any length. */
static size_t make_payload(char *payload, uint64_t number) {
    size_t length = number % 5 ? number * 37 % 130 : number * 101 % LONGEST;
    memset(payload, number % 3 == 1 ? 0xff : 0, length);
    if (number % 3 == 2)
        fill_random(payload, length, &number);
    return length;
}

/* Checks that the entries are those from `first` on, and counts them. */
static uint64_t count_entries(uint64_t first) {
    char actual[LONGEST], expected[LONGEST];
    size_t cursor = 0, length;
    uint64_t count = 0;
    pmr_status status;
    while ((status = pmr_log_next(log, &cursor, actual, sizeof actual, &length)) == PMR_OK)
        EXPECT(length == make_payload(expected, first + count++) &&
               !memcmp(actual, expected, length));
    EXPECT(status == PMR_END);
    return count;
}

static pmr_status append(uint64_t number) {
    char payload[LONGEST];
    size_t length = make_payload(payload, number);
    /* An exact allocation, so that the sanitizer sees any read past the payload. */
    char *exact = memcpy(malloc(length), payload, length);
    pmr_status status = pmr_log_append(log, exact, length);
    free(exact);
    return status;
}

static void fill_and_reuse(void) {
    EACH_CONFIG(config) {
        OK(pmr_log_create(pool, 0, SIZE, &config, &log));
        for (uint64_t first = 0, next = 0; first < 300; first = next) {
            pmr_status status;
            while ((status = append(next)) == PMR_OK)
                if (++next % 97 == 0)
                    reopen();
            EXPECT(status == PMR_ERR_FULL && count_entries(first) == next - first);
            reopen();
            EXPECT(count_entries(first) == next - first);
            OK(pmr_log_truncate(log));
            reopen();
            EXPECT(count_entries(0) == 0 && pmr_log_used(log) == 0);
        }
        pmr_log_close(log);
        OK(pmr_pool_erase(pool, 0));
    }
}

CASE(entries_survive_filling_reopening_and_reuse) {
    pool = fresh_pool(SIZE);
    with_each_cpu(fill_and_reuse);
    OK(pmr_pool_close(pool));
}

CASE(barriers_are_the_papers) {
    EACH_CONFIG(config) {
        start(&config, SIZE);
        for (int number = 0; number < 70; number++)
            EXPECT_BARRIERS(config.kind == PMR_LOG_POPLOG || config.kind == PMR_LOG_RAWL ? 1 : 2,
                            append(number));
        EXPECT_BARRIERS(3, pmr_log_truncate(log));
        finish();
    }
}

CASE(sizes_are_exact_and_wrong_ones_are_named) {
    char payload[300] = "";
    size_t cursor = 0, length;
    EACH_CONFIG(config) {
        start(&config, pmr_log_region_size(&config, 3, 56));
        for (int entry = 0; entry < 3; entry++)
            OK(pmr_log_append(log, payload, 56));
        FAILS(PMR_ERR_FULL, pmr_log_append(log, payload, 56));
        FAILS(PMR_ERR_SIZE, pmr_log_append(log, payload, SIZE_MAX));
        FAILS(PMR_ERR_SIZE, pmr_log_append(log, payload, pmr_log_capacity(log)));
        FAILS(PMR_ERR_ARGUMENT, pmr_log_append(log, NULL, 1));
        FAILS(PMR_ERR_SIZE, pmr_log_next(log, &cursor, NULL, 0, &length));
        EXPECT(length == 56 && cursor == 0);
        FAILS(PMR_ERR_ARGUMENT, pmr_log_next(log, &(size_t){SIZE}, payload, 300, &length));
        finish();
    }
    EXPECT(pmr_log_region_size(NULL, 10, 56) == FIRST_ENTRY + 10 * PMR_LINE);
    EXPECT(pmr_log_region_size(NULL, SIZE_MAX / 2, 56) == 0);
    pool = fresh_pool(SIZE);
    FAILS(PMR_ERR_SIZE, pmr_log_create(pool, 0, FIRST_ENTRY, NULL, &log));
    FAILS(PMR_ERR_ARGUMENT, pmr_log_create(pool, 0, SIZE, &(pmr_log_config){.kind = 9}, &log));
    finish();
}

/* Closes the log and forgets that it was closed. */
static char *crash(void) {
    pmr_log_close(log);
    char *data = pmr_pool_data(pool);
    memset(data + PMR_LINE, 0, PMR_LINE);
    return data + FIRST_ENTRY;
}

CASE(remains_of_a_torn_entry_cannot_complete_another) {
    char ones[120], other[120];
    memset(ones, 0x0f, sizeof ones);
    memset(other, 0xf0, sizeof other);
    for (pmr_log_config config = {0}; config.kind <= PMR_LOG_CLASSIC; config.kind++) {
        start(&config, SIZE);
        OK(pmr_log_append(log, ones, sizeof ones));
        char *entry = crash();
        memset(entry, 0, PMR_LINE);
        OK(pmr_log_open(pool, 0, &log));
        EXPECT(pmr_log_used(log) == 0);

        char before[2 * PMR_LINE];
        memcpy(before, entry + PMR_LINE, sizeof before);
        OK(pmr_log_append(log, other, sizeof other));
        memcpy(crash() + PMR_LINE, before, sizeof before);
        OK(pmr_log_open(pool, 0, &log));
        EXPECT(pmr_log_used(log) == 0);
        finish();
    }
}

CASE(damage_is_not_mistaken_for_a_tear) {
    static char before[SIZE];
    for (int damage = 0; damage < 4; damage++) {
        start(&(pmr_log_config){.max_entry = 56}, SIZE);
        for (int entry = 0; entry < 4; entry++)
            OK(pmr_log_append(log, "payload", 7));
        char *entries = (char *)pmr_pool_data(pool) + FIRST_ENTRY;
        if (damage == 0) {
            pmr_log_close(log);
            entries[3 * PMR_LINE + 8] = 0;
        } else {
            memset(crash() + PMR_LINE + (damage == 1 ? 8 : 0), 0, damage == 2 ? 1 : 8);
        }
        memcpy(before, pmr_pool_data(pool), SIZE);
        FAILS(PMR_ERR_DAMAGED, pmr_log_open(pool, 0, &log));
        EXPECT(memcmp(before, pmr_pool_data(pool), SIZE) == 0);
        finish();
    }
}

CASE(a_reader_recovers_without_changing_the_file) {
    start(NULL, SIZE);
    OK(append(0));
    crash()[PMR_LINE + 8] = 1;
    OK(pmr_pool_close(pool));
    for (int time = 0; time < 2; time++) {
        OK(pmr_pool_open("pool", NULL, PMR_POOL_READ_ONLY, &pool));
        EXPECT(((char *)pmr_pool_data(pool))[FIRST_ENTRY + PMR_LINE + 8] == 1);
        OK(pmr_log_open(pool, 0, &log));
        EXPECT(count_entries(0) == 1);
        FAILS(PMR_ERR_READ_ONLY, append(1));
        finish();
    }
}

static void *append_or_read(void *thread) {
    for (uint64_t number = 0; number < 200; number++)
        thread ? (void)count_entries(0) : OK(append(number));
    return NULL;
}

CASE(readers_run_beside_the_appender) {
    start(NULL, SIZE);
    run_threads(append_or_read, 3);
    EXPECT(count_entries(0) == 200);
    finish();
}
