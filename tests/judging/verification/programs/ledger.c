/* ledger POOL [ARG]: appends entries to a log. Each macro builds one variation, sound or not. */
#include <pthread.h>
#include <time.h>

#include "../../../surface/reporting/programs/pm.h"

#ifndef ENTRIES
#define ENTRIES 3
#endif

#ifndef STATISTICS
#define STATISTICS 0 /* stores to DRAM before the commit's flush, and perhaps after it */
#endif

volatile uint64_t acknowledged, statistic;
int locked;
static word *pool;

#ifdef ORIGINAL
#define FLUSH(p) clflush(p)
#define FENCE() mfence()
#define LEAD()
#else
#define FLUSH(p) clwb(p)
#ifdef LOCKED_FENCES
#define FENCE() __asm__ volatile("lock notl -136(%%rsp)" ::: "memory")
#else
#define FENCE() sfence()
#endif
#define LEAD() FENCE()
#endif

#ifndef FAULT
#define FAULT NONE
#endif
enum {
    NONE,
    NO_FENCE,
    NO_FLUSH,
    WRONG_LINE,
    FENCE_BEFORE_FLUSH,
    FENCE_AFTER_STORE,
    NO_LAST_FENCE,
    WRITE_BEFORE_FENCE,
    STORE_BEFORE_FENCE,
    STORE_BEFORE_FLUSH,
    NO_LEAD,
    NO_LEAD_AFTER_DRAM,
    NO_STREAM_FENCE,
    OTHER_VALUE,
    OTHER_OUTPUT,
    OTHER_STATUS,
    NO_HELP,
    SWAPPED_IN_LINE,
    STREAMED_IN_LINE,
    TRADED_WITH_STATISTIC,
    OTHER_FILE,
};
#define WHEN(fault, action)                                                                        \
    if (FAULT == fault)                                                                            \
    action
#define UNLESS(fault, action)                                                                      \
    if (FAULT != fault)                                                                            \
    action

static void say(const char *text) {
    if (write(1, text, strlen(text)) < 0) {
        exit(3);
    }
}

static void keep_statistics(void) {
    for (int left = STATISTICS; left > 0; left--) {
        statistic++;
    }
}

OUT_OF_LINE void append(uint64_t value) {
    word *entry = pool + (2 + 2 * *pool) * LINE_WORDS, *tail = entry + LINE_WORDS;
    WHEN(SWAPPED_IN_LINE, entry[1] = value);
    entry[0] = value;
    if (FAULT == STREAMED_IN_LINE) {
        stream(entry + 1, value);
    } else {
        UNLESS(SWAPPED_IN_LINE, entry[1] = value + (FAULT == OTHER_VALUE));
    }
    *tail = value;
    UNLESS(NO_LEAD, { LEAD(); });
    FLUSH(entry);
    WHEN(FENCE_BEFORE_FLUSH, FENCE());
    UNLESS(NO_FLUSH, FLUSH(FAULT == WRONG_LINE ? tail + LINE_WORDS : tail));
    if (FAULT != NO_FENCE && FAULT != FENCE_BEFORE_FLUSH && FAULT != FENCE_AFTER_STORE) {
        FENCE();
    }
    *pool += 1; /* the commit */
    WHEN(FENCE_AFTER_STORE, FENCE());
    keep_statistics();
    WHEN(STORE_BEFORE_FLUSH, acknowledged = value);
    if (STATISTICS || FAULT == STORE_BEFORE_FLUSH) {
        LEAD();
    }
    FLUSH(pool);
#ifdef LATE_STATISTICS
    UNLESS(TRADED_WITH_STATISTIC, keep_statistics());
#endif
    WHEN(WRITE_BEFORE_FENCE, say("ok\n"));
    WHEN(STORE_BEFORE_FENCE, acknowledged = value);
    WHEN(TRADED_WITH_STATISTIC, acknowledged = value);
    FENCE();
    if (FAULT == TRADED_WITH_STATISTIC) {
        keep_statistics();
    } else if (FAULT != STORE_BEFORE_FENCE && FAULT != STORE_BEFORE_FLUSH) {
        acknowledged = value;
    }
    UNLESS(WRITE_BEFORE_FENCE, say("ok\n"));
}

static void *help(void *line) {
    UNLESS(NO_HELP, FLUSH(line));
    FENCE();
    pool[202 * LINE_WORDS] = 1;
    return NULL;
}

OUT_OF_LINE static void close_ledger(void) {
    word *trailer = pool + 200 * LINE_WORDS;
    trailer[LINE_WORDS] = 1;
    pthread_t helper;
    if (getenv("HELPER") &&
        pthread_create(&helper, NULL, help, (void *)&trailer[LINE_WORDS]) == 0) {
        pthread_join(helper, NULL);
    }
    stream(pool + LINE_WORDS, 1);
    UNLESS(NO_STREAM_FENCE, FENCE());
    trailer[0] = (uintptr_t)pool;
    trailer[1] = (uintptr_t)&locked;
    trailer[2] = (uintptr_t)&trailer;
    trailer[3] = (uintptr_t)malloc(8);
    trailer[4] = (uintptr_t)malloc(1 << 20);
    trailer[5] = (uintptr_t)stdout;
    locked = 1;
    UNLESS(NO_LEAD_AFTER_DRAM, { LEAD(); });
    FLUSH(trailer);
    UNLESS(NO_LAST_FENCE, FENCE());
}

int ledger(int argc, char **argv) {
    const char *mode = argc > 2 ? argv[2] : "";
    if (strcmp(mode, "recreate") == 0) {
        unlink(argv[1]);
    }
    pool = strcmp(mode, "heap") ? map_pool(argv[1], 0) : memset(aligned_alloc(64, 16384), 0, 16384);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t value = strcmp(mode, "clock") == 0 ? (uint64_t)now.tv_nsec : 7;
    if (strcmp(mode, "input") == 0 && scanf("%lu", &value) != 1) {
        return 4;
    }
    if (strcmp(mode, "timed") == 0) {
        fprintf(stderr, "%ld\n", now.tv_nsec);
    }
    if (strcmp(mode, "idle") == 0) {
        return 0;
    }
    for (int entry = 0; entry < ENTRIES; entry++) {
        append(value + entry);
    }
    close_ledger();
    WHEN(OTHER_OUTPUT, say("surprise\n"));
    WHEN(OTHER_FILE, dprintf(creat("extra", 0666), "surprise"));
    return FAULT == OTHER_STATUS;
}

#ifndef LIBRARY
int main(int argc, char **argv) { return ledger(argc, argv); }
#endif
