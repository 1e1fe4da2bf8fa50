/* A writer and a reader that meet in unusual ways. Usage: awkward SCENE POOL */
#include <err.h>
#include <fcntl.h>
#include <immintrin.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static volatile struct {
    _Alignas(64) long value;
    _Alignas(64) long copy;
} * pool;
static const char *scene;
static volatile bool is_persisting, has_persisted;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int listener;

static bool is(const char *name) { return !strcmp(scene, name); }

static void *swap_in_vain(void *unused) {
    __sync_bool_compare_and_swap(&pool->value, 2, 3);
    return unused;
}

static void publish(void) {
    pthread_mutex_lock(&lock);
    pool->value = 1; /* store: value */
    pthread_t other;
    if (is("failed_swap") && !pthread_create(&other, NULL, swap_in_vain, NULL))
        pthread_join(other, NULL);
    pthread_mutex_unlock(&lock);
    is_persisting = true;
    if (is("msync"))
        msync((void *)pool, 4096, MS_SYNC);
    else
        _mm_clflush((void *)&pool->value);
    has_persisted = true;
}

static long look(void) {
    pthread_mutex_lock(&lock);
    long value = pool->value; /* load: value */
    pthread_mutex_unlock(&lock);
    return value;
}

/* Gives the writer far more time than it needs when it is not held. */
static void hang_if_the_writer_is_slow(void) {
    for (long spins = 0; !has_persisted; spins += is_persisting && look())
        if (spins > 10)
            pthread_mutex_lock(&lock), pthread_mutex_lock(&lock);
        else if (is_persisting)
            usleep(2000);
}

static void *reader(void *unused) {
    if (is("deadlock"))
        return hang_if_the_writer_is_slow(), unused;
    int client = is("server") ? accept(listener, NULL, NULL) : 1;
    if (is("synced_file") || is("log_file"))
        client = creat("file", 0666);
    if (is("unshared"))
        return pool->copy = 1, unused;
    if (is("sleeper"))
        usleep(60000);
    while (is("failed_swap") && !is_persisting)
        usleep(100);
    long value = look();
    if (is("one_fence")) {
        pool->copy = value + 1;
        _mm_clflushopt((void *)&pool->copy);
        _mm_clflushopt((void *)&pool->value);
        _mm_sfence();
    } else if (is("helps_first")) {
        _mm_clflushopt((void *)&pool->value);
        pool->copy = value + 1;
        _mm_clflushopt((void *)&pool->copy);
        _mm_sfence();
    } else if (!is("silent") && write(client, &value, 1) != 1) {
        err(1, "write");
    } else if (is("synced_file") && fsync(client)) {
        err(1, "fsync");
    }
    return unused;
}

int main(int argc, char **argv) {
    int file = argc == 3 ? open(argv[2], O_RDWR | O_CREAT, 0666) : -1;
    if (file < 0 || ftruncate(file, sizeof *pool))
        errx(2, "usage: awkward SCENE POOL");
    pool = mmap(NULL, sizeof *pool, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    scene = argv[1];
    if (is("alone"))
        return publish(), 0;
    if (is("server")) {
        struct sockaddr_un address = {AF_UNIX, "server.socket"};
        pool->value = 2; /* store: unflushed */
        listener = socket(AF_UNIX, SOCK_STREAM, 0);
        if (bind(listener, (void *)&address, sizeof address) || listen(listener, 1))
            err(1, "bind");
    }
    char byte;
    if (is("input") && read(0, &byte, 1) != 1)
        errx(1, "there is no input");
    pthread_t thread;
    pthread_create(&thread, NULL, reader, NULL);
    if (!is("server"))
        publish();
    pthread_join(thread, NULL);
    return is("server") || is("endless") ? pause() : 0;
}
