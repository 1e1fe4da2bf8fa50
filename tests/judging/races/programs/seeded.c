/* Threads that act on each other's data. Each scenario has a racy form and a right one.
 * Usage: seeded SCENARIO racy|right POOL, and seeded SCENARIO check IMAGE
 *
 * A writer publishes the numbers up to ROUNDS, and a reader makes what it sees durable, or prints
 * it. After a crash the reader must not be ahead. Neither thread waits for the other to start. */
#include <err.h>
#include <fcntl.h>
#include <immintrin.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ROUNDS = 200, RARE_ROUND = 150, DIRTY = 1 << 30 };
#define LINE _Alignas(64)

static struct {
    LINE volatile long value;
    LINE volatile long second;
    LINE volatile long copy;
    LINE atomic_long shared;
    LINE atomic_int lock;
    LINE long record[8];
    struct {
        LINE volatile long number;
    } nodes[ROUNDS + 1];
} * pool;

static bool is_right;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t arrival = PTHREAD_COND_INITIALIZER;
static atomic_int spin, sequence, writers;
static volatile size_t record_size = sizeof pool->record;

static void persist(const volatile void *address) {
    _mm_clflush((const void *)address);
    _mm_mfence();
}

static void persist_if(bool condition, const volatile void *address) {
    if (condition)
        persist(address);
}

static void keep(long number) {
    pool->copy = number; /* keeps */
    persist(&pool->copy);
}

static void lock(atomic_int *word) {
    while (atomic_exchange(word, 1))
        sched_yield();
}

static void unlock(atomic_int *word) { atomic_store_explicit(word, 0, memory_order_release); }

static void write_mutex(long number) {
    pthread_mutex_lock(&mutex);
    pool->value = number; /* store: mutex */
    persist_if(is_right, &pool->value);
    pthread_mutex_unlock(&mutex);
    persist_if(!is_right, &pool->value);
}

static void read_mutex(void) {
    pthread_mutex_lock(&mutex);
    long number = pool->value; /* load: mutex, mutex_rare */
    pthread_mutex_unlock(&mutex);
    keep(number);
}

static void write_unflushed(long number) {
    pthread_mutex_lock(&mutex);
    pool->value = number; /* store: mutex_unflushed */
    persist_if(is_right, &pool->value);
    pthread_mutex_unlock(&mutex);
}

static void read_and_print(void) {
    pthread_mutex_lock(&mutex);
    long number = pool->value; /* load: mutex_unflushed */
    pthread_mutex_unlock(&mutex);
    dprintf(1, "%ld\n", number);
}

static void write_rarely(long number) {
    pthread_mutex_lock(&mutex);
    if (number == RARE_ROUND) {
        pool->value = RARE_ROUND; /* store: mutex_rare */
        persist_if(is_right, &pool->value);
    } else {
        pool->second = number;
    }
    pthread_mutex_unlock(&mutex);
    persist(number == RARE_ROUND ? &pool->value : &pool->second);
}

static long queued;

static void write_queue(long number) {
    pthread_mutex_lock(&mutex);
    pool->nodes[number].number = number; /* store: mutex_queue */
    persist_if(is_right, &pool->nodes[number]);
    queued = number;
    pthread_cond_signal(&arrival);
    pthread_mutex_unlock(&mutex);
    persist_if(!is_right, &pool->nodes[number]);
}

static void read_queue(void) {
    static long taken;
    pthread_mutex_lock(&mutex);
    while (taken == queued)
        pthread_cond_wait(&arrival, &mutex);
    long number = pool->nodes[++taken].number; /* load: mutex_queue */
    pthread_mutex_unlock(&mutex);
    keep(number);
}

static void write_unfenced(long number) {
    lock(&spin);
    pool->value = number; /* store: spin_fence */
    _mm_clflushopt((void *)&pool->value);
    if (is_right)
        _mm_sfence();
    unlock(&spin);
    _mm_sfence();
}

static void write_streamed(long number) {
    lock(&spin);
    _mm_stream_si64((long long *)&pool->value, number); /* store: spin_stream */
    if (is_right)
        _mm_sfence();
    unlock(&spin);
    _mm_sfence();
}

static void read_spin(void) {
    lock(&spin);
    long number = pool->value; /* load: spin_fence, spin_stream */
    unlock(&spin);
    keep(number);
}

static void write_record(long number) {
    long record[8] = {number};
    lock(&pool->lock);
    memcpy(pool->record, record, record_size); /* store: spin_in_pool */
    persist_if(is_right, pool->record);
    unlock(&pool->lock);
    persist_if(!is_right, pool->record);
}

static void read_record(void) {
    long record[8];
    lock(&pool->lock);
    memcpy(record, pool->record, record_size); /* load: spin_in_pool */
    unlock(&pool->lock);
    keep(record[0]);
}

static void write_sequence(long number) {
    sequence++;
    pool->value = number; /* store: sequence */
    persist_if(is_right, &pool->value);
    sequence++;
    persist_if(!is_right, &pool->value);
}

static void write_two_lines(long number) {
    sequence++;
    pool->second = number;
    pool->value = number; /* store: sequence_two_lines */
    persist(&pool->second);
    persist_if(is_right, &pool->value);
    sequence++;
    persist_if(!is_right, &pool->value);
}

static void read_sequence(void) {
    long number;
    for (;; sched_yield()) {
        int before = sequence;
        number = pool->value; /* load: sequence, sequence_two_lines */
        if (before % 2 == 0 && before == sequence)
            break;
    }
    keep(number);
}

static void push(long number) {
    long top = pool->shared;
    do {
        pool->nodes[number].number = top;
        persist(&pool->nodes[number]);
    } while (!atomic_compare_exchange_weak(&pool->shared, &top, number)); /* store: stack */
    persist(&pool->shared);
}

static void peek(void) {
    long top = pool->shared; /* load: stack */
    persist_if(is_right, &pool->shared);
    keep(top);
}

static void write_dirty(long number) {
    pool->shared = number | DIRTY; /* store: dirty_bit */
    persist(&pool->shared);
    pool->shared = number;
}

static void read_dirty(void) {
    long number;
    while ((number = pool->shared) & DIRTY && is_right) /* load: dirty_bit */
        _mm_pause();
    keep(number & ~DIRTY);
}

/* FliT: a count of writers tells the reader when it has to flush. */
static void write_flit(long number) {
    writers++;
    pool->value = number; /* store: flit */
    _mm_clflushopt((void *)&pool->value);
    _mm_sfence();
    writers--;
}

static void read_flit(void) {
    long number = pool->value; /* load: flit */
    if (writers && is_right)
        _mm_clflushopt((void *)&pool->value);
    _mm_sfence();
    keep(number);
}

static const struct scenario {
    const char *name;
    void (*write)(long), (*read)(void);
} scenarios[] = {
    {"mutex", write_mutex, read_mutex},
    {"mutex_unflushed", write_unflushed, read_and_print},
    {"mutex_rare", write_rarely, read_mutex},
    {"mutex_queue", write_queue, read_queue},
    {"spin_fence", write_unfenced, read_spin},
    {"spin_stream", write_streamed, read_spin},
    {"spin_in_pool", write_record, read_record},
    {"sequence", write_sequence, read_sequence},
    {"sequence_two_lines", write_two_lines, read_sequence},
    {"stack", push, peek},
    {"dirty_bit", write_dirty, read_dirty},
    {"flit", write_flit, read_flit},
};
static const struct scenario *chosen = scenarios;

static void *reader(void *unused) {
    for (int i = 0; i < ROUNDS; i++)
        chosen->read();
    return unused;
}

static void *writer(void *unused) {
    for (long number = 1; number <= ROUNDS; number++)
        chosen->write(number);
    return unused;
}

static int check(void) {
    long seen = pool->copy, written = pool->value | pool->record[0] | (pool->shared & ~DIRTY);
    FILE *output = getenv("BENTO_OUTPUT") ? fopen(getenv("BENTO_OUTPUT"), "r") : NULL;
    while (output && fscanf(output, "%ld", &seen) == 1)
        continue;
    while (chosen->write == write_queue && written < ROUNDS && pool->nodes[written + 1].number)
        written++;
    if (seen > written)
        errx(1, "the reader has %ld, and the writer only %ld", seen, written);
    return 0;
}

int main(int argc, char **argv) {
    int file = argc == 4 ? open(argv[3], O_RDWR | O_CREAT, 0666) : -1;
    if (file < 0 || ftruncate(file, sizeof *pool))
        errx(2, "usage: seeded SCENARIO racy|right|check POOL");
    pool = mmap(NULL, sizeof *pool, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    while (strcmp(chosen->name, argv[1]))
        if (++chosen == scenarios + sizeof scenarios / sizeof *scenarios)
            errx(2, "there is no scenario %s", argv[1]);
    if (!strcmp(argv[2], "check"))
        return check();
    is_right = !strcmp(argv[2], "right");
    pthread_t threads[2];
    pthread_create(&threads[0], NULL, reader, NULL);
    pthread_create(&threads[1], NULL, writer, NULL);
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
}
