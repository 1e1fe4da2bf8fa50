/* A server that keeps a score for each player in a pool, and its client. It has one crash bug.
 *
 *     scores serve POOL
 *     scores ask              sends each line, "set PLAYER SCORE" or "get PLAYER" */
#include <fcntl.h>
#include <immintrin.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { ENTRIES = 1024 };

static struct journal {
    volatile long count;
    _Alignas(64) volatile struct { long player, score; } entries[ENTRIES];
} * journal;

static void persist(volatile void *address) {
    _mm_mfence();
    _mm_clflush((void *)address);
    _mm_mfence();
}

static void set(long player, long score) {
    long next = journal->count;
    journal->entries[next].player = player;
    journal->entries[next].score = score;
    journal->count = next + 1;
    persist(&journal->entries[next]);
    persist(&journal->count);
}

static long get(long player) {
    for (long at = journal->count - 1; at >= 0; at--)
        if (journal->entries[at].player == player)
            return journal->entries[at].score;
    return 0;
}

static void converse(int client) {
    FILE *requests = fdopen(client, "r");
    for (char line[80]; fgets(line, sizeof line, requests);) {
        long player = 0, score = 0;
        if (sscanf(line, "%*s %ld %ld", &player, &score) == 2 && journal->count < ENTRIES)
            set(player, score);
        dprintf(client, "%ld\n", get(player));
    }
    fclose(requests);
}

int main(int count, char **words) {
    struct sockaddr_un address = {AF_UNIX, "scores.socket"};
    int end = socket(AF_UNIX, SOCK_STREAM, 0);
    if (count == 3) {
        int pool = open(words[2], O_RDWR | O_CREAT, 0666);
        unlink(address.sun_path);
        if (ftruncate(pool, sizeof *journal) || bind(end, (void *)&address, sizeof address))
            return perror("scores"), 1;
        journal = mmap(NULL, sizeof *journal, PROT_READ | PROT_WRITE, MAP_SHARED, pool, 0);
        for (listen(end, 8);;)
            converse(accept(end, NULL, NULL));
    }
    if (connect(end, (void *)&address, sizeof address))
        return perror("scores"), 1;
    FILE *replies = fdopen(end, "r");
    for (char line[80]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        if (write(end, line, strlen(line)) < 0 || !fgets(line, sizeof line, replies))
            return 1;
        fputs(line, stdout);
    }
}
