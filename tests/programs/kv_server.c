/* A threaded server on a Unix socket, with a pool and a log file beside it; its client; and its
 * checker. -DLOSES_VALUES never flushes a value, and -DUNSYNCED_LOG never syncs the log. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>
#include <x86intrin.h>

enum { SLOTS = 512 };

static struct slot {
    _Alignas(64) volatile uint64_t value;
    volatile uint64_t stamp;
    _Alignas(64) volatile uint64_t key;
    volatile uint64_t last_read; /* volatile on purpose */
} * slots;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int log_file;

static void map_pool(const char *path) {
    int file = open(path, O_RDWR | O_CREAT, 0666);
    if (ftruncate(file, SLOTS * sizeof *slots) != 0)
        exit(3);
    slots = mmap(NULL, SLOTS * sizeof *slots, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

__attribute__((noinline)) static void persist(volatile void *address) {
    _mm_clflush((void *)address);
    _mm_mfence();
}

__attribute__((noinline)) static void store_item(uint64_t key, uint64_t value) {
    struct slot *slot = slots;
    while (slot->key)
        slot++;
    slot->value = value; /* value */
    slot->stamp = __rdtsc() << 2 | rand() % 4;
#ifndef LOSES_VALUES
    persist(&slot->value);
#endif
    slot->key = key; /* key */
    persist(&slot->key);
    if (write(log_file, "+", 1) != 1)
        exit(4);
#ifndef UNSYNCED_LOG
    fdatasync(log_file);
#endif
}

__attribute__((noinline)) static uint64_t fetch_item(uint64_t key) {
    uint64_t value = 0;
    for (struct slot *slot = slots; slot->key; slot++)
        if (slot->key == key)
            value = slot->value, slot->last_read++;
    return value;
}

static void *converse(void *opaque) {
    int connection = (intptr_t)opaque;
    FILE *requests = fdopen(connection, "r");
    for (char line[80]; fgets(line, sizeof line, requests);) {
        uint64_t key = 0, value = 0;
        pthread_mutex_lock(&lock);
        if (sscanf(line, "set %lu %lu", &key, &value) == 2)
            store_item(key, value), strcpy(line, "stored\n");
        else if (sscanf(line, "get %lu", &key) == 1)
            sprintf(line, "%lu\n", fetch_item(key));
        else
            abort();
        pthread_mutex_unlock(&lock);
        send(connection, line, strlen(line), MSG_NOSIGNAL);
    }
    fclose(requests);
    return NULL;
}

static int serve(int listener, const struct sockaddr_un *address, const char *pool) {
    char path[4096];
    snprintf(path, sizeof path, "%s.log", pool);
    log_file = open(path, O_WRONLY | O_CREAT | O_APPEND, 0666);
    map_pool(pool);
    unlink(address->sun_path);
    if (bind(listener, (const void *)address, sizeof *address) != 0 || listen(listener, 16) != 0)
        return 5;
    for (pthread_t thread;;)
        pthread_create(&thread, NULL, converse, (void *)(intptr_t)accept(listener, NULL, NULL));
}

/* Its output is buffered, so it prints every reply late, unless it is to be prompt. */
static int ask(int server, const struct sockaddr_un *address, int is_prompt) {
    if (connect(server, (const void *)address, sizeof *address) != 0)
        return 6;
    FILE *replies = fdopen(server, "r");
    for (char line[80]; fgets(line, sizeof line, stdin);) {
        if (send(server, line, strlen(line), MSG_NOSIGNAL) < 0 ||
            !fgets(line, sizeof line, replies))
            return 7;
        fputs(line, stdout);
        if (is_prompt)
            fflush(stdout);
    }
    return 0;
}

/* For a client that only sets, each value being ten times its key. */
static int check(const char *image) {
    char path[4096];
    struct stat log = {0};
    snprintf(path, sizeof path, "%s.log", image);
    stat(path, &log);
    map_pool(image);
    long acknowledged = atol(getenv("BENTO_OUTPUT_BYTES")) / strlen("stored\n"), count = 0;
    for (; slots[count].key; count++)
        if (slots[count].value != 10 * slots[count].key)
            return puts("a value is lost");
    if (count < acknowledged)
        return puts("an acknowledged item is missing");
    return log.st_size < acknowledged ? puts("the log is short") : 0;
}

int main(int count, char **words) {
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = "kv.socket"};
    int end = socket(AF_UNIX, SOCK_STREAM, 0);
    if (count == 3)
        return strcmp(words[1], "check") == 0 ? check(words[2]) : serve(end, &address, words[2]);
    return ask(end, &address, strcmp(words[1], "ask") == 0);
}
