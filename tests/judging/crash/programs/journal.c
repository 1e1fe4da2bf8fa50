/* An append-only journal with a seeded bug: journal run POOL BUG [COUNT], journal check POOL.
 * A record is written and persisted, and then the count commits it. */
#include "pool.h"

#include <emmintrin.h>
#include <pthread.h>
#include <sched.h>

enum { WORDS = 12 }; /* so a record spans two lines */

struct journal {
    uint64_t count;
    _Alignas(64) uint64_t pairs[2][2]; /* equal halves; the count selects the live pair */
    _Alignas(64) uint64_t records[][WORDS];
};

static const char *bug;
static struct journal *journal;

static int seeded(const char *name) { return !strcmp(bug, name); }

static uint64_t content(uint64_t record, int word) { return record * 100 + word + 1; }

static volatile int fence_wanted;

static void *fence_on_request(void *unused) {
    for (;; sched_yield())
        if (fence_wanted) {
            sfence();
            fence_wanted = 0;
        }
    return unused;
}

static void commit(uint64_t count) {
    store(&journal->count, count); /* commit */
    if (!seeded("missing-commit-flush"))
        clwb(&journal->count);
    if (seeded("early-acknowledgement"))
        acknowledge();
    if (!seeded("missing-commit-fence"))
        sfence();
}

static void write_record(uint64_t index) {
    uint64_t *record = journal->records[index], draft[WORDS];
    for (int word = 0; word < WORDS; word++)
        draft[word] = content(index, word);
    if (seeded("unfenced-non-temporal") || seeded("none-non-temporal")) {
        for (int word = 0; word < WORDS; word++)
            stream(record + word, draft[word]); /* stream */
    } else if (seeded("unflushed-string") || seeded("none-string")) {
        void *to = record, *from = draft;
        size_t words = WORDS;
        __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(words)::"memory"); /* string */
    } else {
        for (int word = 0; word < WORDS; word++)
            store(record + word, draft[word]); /* record */
    }
}

static void flush_record(uint64_t index) {
    uint64_t *record = journal->records[index];
    if (seeded("missing-flush") || seeded("unflushed-string") || strstr(bug, "non-temporal"))
        return;
    if (seeded("rarely-missing-flush") && index == 77)
        return;
    clwb(seeded("wrong-line") ? record + 2 * WORDS : record);
    if (!seeded("missing-last-line"))
        clwb(record + WORDS - 1);
}

static void write_pair(uint64_t count) {
    uint64_t *pair = journal->pairs[(count - seeded("torn-16-bytes")) % 2];
    _mm_store_si128((__m128i *)pair, _mm_set1_epi64x(count)); /* pair */
    clflush(pair);
    if (seeded("torn-16-bytes")) {
        store(&journal->pairs[count % 2][0], count);
        store(&journal->pairs[count % 2][1], count);
        clflush(pair);
    }
}

static void append(uint64_t index) {
    write_pair(index + 1);
    if (seeded("swapped-stores"))
        commit(index + 1);
    if (seeded("flush-before-store"))
        flush_record(index);
    write_record(index);
    if (seeded("fence-before-flush"))
        sfence();
    if (seeded("none-msync"))
        msync(journal, POOL_BYTES, MS_SYNC);
    else if (!seeded("flush-before-store"))
        flush_record(index);
    if (seeded("fence-in-another-thread")) {
        for (fence_wanted = 1; fence_wanted;)
            sched_yield();
    } else if (seeded("none-locked")) {
        static int lock;
        __atomic_fetch_add(&lock, 1, __ATOMIC_SEQ_CST);
    } else if (seeded("lfence-for-sfence")) {
        _mm_lfence();
    } else if (!seeded("missing-fence") && !seeded("fence-before-flush") &&
               !seeded("unfenced-non-temporal") && !seeded("none-msync")) {
        sfence();
    }
    commit(index + 1);
    if (!seeded("early-acknowledgement"))
        acknowledge();
}

static int check(void) {
    uint64_t count = journal->count, *pair = journal->pairs[count % 2];
    if (pair[0] != pair[1])
        return reject("the pair is torn");
    if (count < acknowledged())
        return reject("an acknowledged record is missing");
    for (uint64_t index = 0; index < count; index++)
        for (int word = 0; word < WORDS; word++)
            if (journal->records[index][word] != content(index, word))
                return reject("a committed record is incomplete");
    return 0;
}

int main(int argc, char **argv) {
    journal = map_pool(argv[2]);
    if (!strcmp(argv[1], "check"))
        return check();
    bug = argv[3];
    pthread_t helper;
    if (seeded("fence-in-another-thread"))
        pthread_create(&helper, NULL, fence_on_request, NULL);
    for (int left = argc > 4 ? atoi(argv[4]) : 3; left; left--)
        append(journal->count);
    return 0;
}
