/* situations POOL NAME: persists correctly, amid something that complicates a comparison. */
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

#include "../../../surface/reporting/programs/pm.h"

static word *pool;

OUT_OF_LINE static void put(int slot) {
    word *record = pool + 4 * slot * LINE_WORDS, *valid = record + 2 * LINE_WORDS;
    record[0] = record[LINE_WORDS] = (uint64_t)gettid();
    clflush(record);
    clflush(record + LINE_WORDS);
    mfence();
    *valid = 1;
    clflush(valid);
    mfence();
}

OUT_OF_LINE static void led_by_a_lock(word *line) {
    static volatile int counters[2];
    *line = 1;
    counters[0] = getppid();
    __atomic_fetch_add(&counters[1], 1, __ATOMIC_SEQ_CST);
    clflush(line);
    mfence();
}

static void *worker(void *first) {
    for (int slot = 0; slot < 5; slot++) {
        put(*(int *)first + slot);
    }
    return NULL;
}

int main(int argc, char **argv) {
    const char *name = argv[argc - 1];
    int is_temporary = strcmp(name, "temporary") == 0;
    if (is_temporary && mkstemp(argv[1]) < 0) {
        return 3;
    }
    pool = map_pool(argv[1], O_TRUNC);
    if (is_temporary) {
        unlink(argv[1]);
    } else if (strcmp(name, "threads") == 0) {
        pthread_t threads[2];
        int firsts[] = {20, 40};
        for (int n = 0; n < 2; n++) {
            pthread_create(&threads[n], NULL, worker, &firsts[n]);
        }
        for (int n = 0; n < 2; n++) {
            pthread_join(threads[n], NULL);
        }
    } else if (strcmp(name, "fork") == 0) {
        if (fork() == 0) {
            put(1);
            _exit(0);
        }
        wait(NULL);
    } else if (strcmp(name, "lock") == 0) {
        led_by_a_lock(pool + 100 * LINE_WORDS);
    } else if (strcmp(name, "addresses") == 0) {
        char self[4096] = "";
        uintptr_t heap = (uintptr_t)malloc(1);
        pool[100 * LINE_WORDS] = heap | 0xbeefUL << 48;
        if (readlink("/proc/self/exe", self, sizeof self) > 0) {
            printf("%s %lx %lu\n", self, heap, heap);
        }
    } else if (strcmp(name, "signal") == 0) {
        signal(SIGUSR1, put);
        raise(SIGUSR1);
    }
    put(0);
    printf("%p %p\n", malloc(1), (void *)pool);
    return strcmp(name, "hang") == 0 ? pause() : 0;
}
