/* Two threads that read and update one table under a lock, with no race.
 * Usage: sharing POOL LOADS */
#include <err.h>
#include <fcntl.h>
#include <immintrin.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WORDS = 1 << 20, LOADS_AN_UPDATE = 10, THREADS = 2 };

static volatile uint64_t *table;
static long updates;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static volatile uint64_t *random_word(uint64_t *state) {
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return &table[(*state >> 32) % WORDS];
}

static void *work(void *seed) {
    uint64_t state = (uintptr_t)seed;
    for (long i = 0; i < updates; i++) {
        uint64_t sum = 1;
        pthread_mutex_lock(&lock);
        for (int load = 0; load < LOADS_AN_UPDATE; load++)
            sum += *random_word(&state);
        volatile uint64_t *word = random_word(&state);
        *word = sum;
        _mm_clflush((const void *)word);
        _mm_mfence();
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

int main(int argc, char **argv) {
    int file = argc == 3 ? open(argv[1], O_RDWR | O_CREAT, 0666) : -1;
    if (file < 0 || ftruncate(file, WORDS * sizeof *table))
        errx(2, "usage: sharing POOL LOADS");
    table = mmap(NULL, WORDS * sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    updates = atol(argv[2]) / LOADS_AN_UPDATE / THREADS;
    pthread_t other;
    if (table == MAP_FAILED || pthread_create(&other, NULL, work, (void *)1))
        err(2, "%s", argv[1]);
    work(NULL);
    pthread_join(other, NULL);
}
