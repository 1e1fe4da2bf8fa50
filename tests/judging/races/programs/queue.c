/* A message queue between two hosts that share memory with no coherence.
 * Usage: queue POOL poll|pipe [FAULT]
 *
 * With `pipe`, each side tells the other through a pipe when it has moved its index. A fault is
 * the name of a flush to leave out, `clwb` in place of the consumer's invalidation of a message, or
 * `one-line` for both indexes in one cache line. */
#include <err.h>
#include <fcntl.h>
#include <immintrin.h>
#include <sched.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SLOTS = 4, WORDS = 16, MESSAGES = 40 };

static volatile struct {
    _Alignas(64) long indexes[16];
    _Alignas(64) long slots[SLOTS][WORDS];
} * queue;
static volatile long *tail, *head;
static const char *fault;
static bool has_pipes;
static int to_consumer[2], to_producer[2];

static void flush(const char *name, const volatile void *start, size_t size) {
    if (!strcmp(name, fault))
        return;
    for (size_t offset = 0; offset < size; offset += 64)
        _mm_clflush((const char *)start + offset);
    _mm_mfence();
}

static void tell(int *pipe) {
    if (has_pipes && write(pipe[1], "", 1) != 1)
        err(1, "write");
}

static void await(int *pipe) {
    char byte;
    if (has_pipes ? read(pipe[0], &byte, 1) != 1 : sched_yield())
        err(1, "read");
}

static void produce(long number) {
    for (long taken = 0; number - taken >= SLOTS;) {
        await(to_producer);
        flush("invalidate-head", head, 8);
        taken = *head; /* load: head */
    }
    volatile long *slot = queue->slots[number % SLOTS];
    for (int i = 0; i < WORDS; i++)
        slot[i] = number + 1; /* store: message */
    flush("write-back-message", slot, sizeof *queue->slots);
    *tail = number + 1; /* store: tail */
    flush("write-back-tail", tail, 8);
    tell(to_consumer);
}

static void consume(long number) {
    do {
        await(to_consumer);
        flush("invalidate-tail", tail, 8);
    } while (*tail <= number); /* load: tail */
    volatile long *slot = queue->slots[number % SLOTS];
    if (strcmp(fault, "clwb"))
        flush("invalidate-message", slot, sizeof *queue->slots);
    else
        _mm_clwb((void *)slot), _mm_clwb((void *)(slot + 8)), _mm_mfence();
    for (int i = 0; i < WORDS; i++)
        if (slot[i] != number + 1) /* load: message */
            errx(1, "message %ld is wrong", number);
    *head = number + 1; /* store: head */
    flush("write-back-head", head, 8);
    tell(to_producer);
}

int main(int argc, char **argv) {
    int file = argc > 2 ? open(argv[1], O_RDWR | O_CREAT | O_TRUNC, 0666) : -1, status;
    if (file < 0 || ftruncate(file, sizeof *queue) || pipe(to_consumer) || pipe(to_producer))
        errx(2, "usage: queue POOL poll|pipe [FAULT]");
    queue = mmap(NULL, sizeof *queue, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    has_pipes = !strcmp(argv[2], "pipe");
    fault = argc > 3 ? argv[3] : "";
    tail = &queue->indexes[0];
    head = &queue->indexes[strcmp(fault, "one-line") ? 8 : 1];
    pid_t child = fork();
    for (long number = 0; number < MESSAGES; number++)
        child ? produce(number) : consume(number);
    return child && (wait(&status) < 0 || status);
}
