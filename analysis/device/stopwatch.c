/*
 * bento-stopwatch BYTES [FOLDER]: times memory accesses for bento.rewriting.device.
 *
 * It maps BYTES of DRAM and, for the pool, BYTES of a nameless file in FOLDER (without one, the
 * pool is that DRAM). Each line of input asks for one run of one or two concurrent tasks:
 *
 *     MILLISECONDS (KERNEL dram|pool same|hot|sequential|random BLOCK_BYTES THREADS)...
 *
 * The answer is the blocks a second of the first task, or `unsupported`.
 */
#define _GNU_SOURCE
#include "kernels.h"

#include <cpuid.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BAD_INPUT = 2, MOST_WORKERS = 256, HOT_BYTES = 256 * LINE, BYTES_PER_CLOCK_READ = 16384 };

struct worker {
    pthread_t thread;
    const struct kernel *kernel;
    struct cursor cursor;
    char pattern[16];
    bool measured;
    double blocks_per_second;
};

static char *dram, *pool;
static size_t region_bytes;
static double run_seconds;
static pthread_barrier_t start_line;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static char *touched(void *region) {
    if (region == MAP_FAILED)
        err(BAD_INPUT, "cannot map %zu bytes", region_bytes);
    /* DAX mappings have huge pages too. Without them, a miss mostly times the page walk. */
    madvise(region, region_bytes, MADV_HUGEPAGE);
    return memset(region, 1, region_bytes);
}

static char *map_pool(const char *folder) {
    int file = open(folder, O_TMPFILE | O_RDWR, 0600);
    if (file < 0 || (errno = posix_fallocate(file, 0, (off_t)region_bytes)))
        err(BAD_INPUT, "cannot make a pool of %zu bytes in %s", region_bytes, folder);
    int access = PROT_READ | PROT_WRITE;
    void *region = mmap(NULL, region_bytes, access, MAP_SHARED_VALIDATE | MAP_SYNC, file, 0);
    if (region == MAP_FAILED)
        region = mmap(NULL, region_bytes, access, MAP_SHARED, file, 0);
    return touched(region);
}

static const struct kernel *find_kernel(const char *name) {
    for (const struct kernel *kernel = kernels; kernel->name; kernel++)
        if (strcmp(kernel->name, name) == 0)
            return kernel;
    errx(BAD_INPUT, "there is no kernel %s", name);
}

static bool is_supported(const struct kernel *kernel) {
    unsigned unused, features = 0;
    __get_cpuid_count(7, 0, &unused, &features, &unused, &unused);
    return (features & kernel->needs) == kernel->needs;
}

static size_t parse_tasks(const char *text, struct worker *workers) {
    char kernel[32], region[8];
    struct worker worker = {.measured = true};
    size_t count = 0, threads, *bytes = &worker.cursor.block_bytes;
    for (int used; sscanf(text, "%31s %7s %15s %zu %zu%n", kernel, region, worker.pattern, bytes,
                          &threads, &used) == 5;
         text += used, worker.measured = false) {
        if (*bytes == 0 || *bytes % LINE || threads > MOST_WORKERS - count)
            errx(BAD_INPUT, "blocks are whole lines, and threads at most %d", MOST_WORKERS);
        worker.kernel = find_kernel(kernel);
        worker.cursor.base = strcmp(region, "dram") == 0 ? dram : pool;
        while (threads--)
            workers[count++] = worker;
    }
    if (count == 0)
        errx(BAD_INPUT, "the request names no task");
    return count;
}

/* Each worker gets a slice of its own, and starts where no recent run left lines in the cache. */
static void place(struct worker *worker, size_t index, size_t workers) {
    struct cursor *cursor = &worker->cursor;
    size_t slice = region_bytes / workers / HOT_BYTES * HOT_BYTES;
    cursor->base += index * slice;
    if (strcmp(worker->pattern, "hot") == 0 && slice > HOT_BYTES)
        slice = HOT_BYTES;
    cursor->count = slice / cursor->block_bytes;
    if (cursor->count == 0)
        errx(BAD_INPUT, "a block of %zu bytes does not fit", cursor->block_bytes);
    cursor->position = (size_t)random() % cursor->count;
    cursor->step = strcmp(worker->pattern, "same") != 0;
    if (strcmp(worker->pattern, "random") == 0)
        cursor->random_state = ((uint64_t)random() << 32) | (uint64_t)random() | 1;
}

static void *work(void *argument) {
    struct worker *worker = argument;
    size_t batch = 1 + BYTES_PER_CLOCK_READ / worker->cursor.block_bytes, blocks = 0;
    pthread_barrier_wait(&start_line);
    double start = now(), elapsed;
    do {
        worker->kernel->run(&worker->cursor, batch);
        blocks += batch;
    } while ((elapsed = now() - start) < run_seconds);
    worker->blocks_per_second = (double)blocks / elapsed;
    return NULL;
}

/* A run is over before the scheduler would have spread its threads. */
static void start_on_next_cpu(struct worker *worker, int *cpu) {
    cpu_set_t allowed, chosen;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        do
            *cpu = (*cpu + 1) % CPU_SETSIZE;
        while (!CPU_ISSET(*cpu, &allowed));
        CPU_ZERO(&chosen);
        CPU_SET(*cpu, &chosen);
        pthread_attr_setaffinity_np(&attributes, sizeof chosen, &chosen);
    }
    if ((errno = pthread_create(&worker->thread, &attributes, work, worker)))
        err(BAD_INPUT, "cannot start a thread");
    pthread_attr_destroy(&attributes);
}

static void answer(const char *request) {
    static struct worker workers[MOST_WORKERS];
    char *tasks;
    run_seconds = strtod(request, &tasks) / 1000;
    size_t count = parse_tasks(tasks, workers);
    for (size_t i = 0; i < count; i++) {
        if (!is_supported(workers[i].kernel)) {
            puts("unsupported");
            return;
        }
        place(&workers[i], i, count);
    }
    pthread_barrier_init(&start_line, NULL, (unsigned)count);
    int cpu = sched_getcpu() - 1;
    for (size_t i = 0; i < count; i++)
        start_on_next_cpu(&workers[i], &cpu);
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        pthread_join(workers[i].thread, NULL);
        total += workers[i].measured ? workers[i].blocks_per_second : 0;
    }
    pthread_barrier_destroy(&start_line);
    printf("%f\n", total);
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3)
        errx(BAD_INPUT, "usage: bento-stopwatch BYTES [FOLDER]");
    region_bytes = strtoull(argv[1], NULL, 10);
    dram = touched(
        mmap(NULL, region_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    pool = argc == 3 ? map_pool(argv[2]) : dram;
    for (char request[256]; fgets(request, sizeof request, stdin); fflush(stdout))
        answer(request);
    return 0;
}
