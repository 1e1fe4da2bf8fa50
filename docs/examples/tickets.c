/* One thread sells tickets, and another keeps a ledger of the sales. Usage: tickets run|check POOL
 * With -DRIGHT, a sale is durable before the lock is freed. */
#include <fcntl.h>
#include <immintrin.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static volatile struct {
    _Alignas(64) long sold;
    _Alignas(64) long booked;
} * pool;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void persist(volatile long *address) {
    _mm_clflush((void *)address);
    _mm_mfence();
}

static void sell(void) {
    pthread_mutex_lock(&lock);
    pool->sold++;
#ifdef RIGHT
    persist(&pool->sold);
#endif
    pthread_mutex_unlock(&lock);
    persist(&pool->sold);
}

static void *book(void *unused) {
    for (int i = 0; i < 100; i++) {
        pthread_mutex_lock(&lock);
        long sold = pool->sold;
        pthread_mutex_unlock(&lock);
        pool->booked = sold;
        persist(&pool->booked);
    }
    return unused;
}

int main(int argc, char **argv) {
    int file = argc == 3 ? open(argv[2], O_RDWR | O_CREAT, 0666) : -1;
    if (file < 0 || ftruncate(file, sizeof *pool))
        return 2;
    pool = mmap(NULL, sizeof *pool, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!strcmp(argv[1], "check"))
        return pool->booked > pool->sold;
    pthread_t bookkeeper;
    pthread_create(&bookkeeper, NULL, book, NULL);
    for (int i = 0; i < 100; i++)
        sell();
    return pthread_join(bookkeeper, NULL);
}
