/* A writer persists its value before it unlocks, and again after. Only the second can go.
 * Usage: doubled POOL
 *
 * The reader does all its work before the writer begins, unless bento holds it back. */
#include <fcntl.h>
#include <immintrin.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ROUNDS = 20 };

static volatile struct { long value; } * pool;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *reader(void *unused) {
    for (int i = 0; i < ROUNDS; i++) {
        pthread_mutex_lock(&lock);
        long value = pool->value; /* load: value */
        pthread_mutex_unlock(&lock);
        dprintf(1, "%ld\n", value);
    }
    return unused;
}

int main(int argc, char **argv) {
    int file = open(argv[argc - 1], O_RDWR | O_CREAT, 0666);
    if (ftruncate(file, sizeof *pool))
        return 2;
    pool = mmap(NULL, sizeof *pool, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, reader, NULL);
    usleep(3000);
    for (long value = 1; value <= ROUNDS; value++) {
        pthread_mutex_lock(&lock);
        pool->value = value;               /* store: value */
        _mm_clflush((void *)&pool->value); /* flush: inside */
        pthread_mutex_unlock(&lock);
        _mm_clflush((void *)&pool->value); /* flush: outside */
    }
    return pthread_join(thread, NULL);
}
