/* A new process loads a value, and does not invalidate it first.
 * Usage: newborn POOL prepared|vouched|late|cousins
 *
 * The value is written back before the fork, or seen by the parent through a flag in its line, or
 * stored only after the fork, or known only to another process that forks at the same time. */
#include <err.h>
#include <fcntl.h>
#include <immintrin.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile struct {
    long value;
    long flag;
} * pool;

static void publish(void) {
    pool->value = 7; /* store: value */
    pool->flag = 1;
    _mm_clflush((void *)pool);
}

static void fork_readers(bool should_load) {
    for (int count = 0; count < 12; count++)
        if (!fork())
            _exit(should_load && pool->value);
    while (wait(NULL) > 0)
        continue;
}

static int start_cousins(const int ends[2]) {
    if (!fork()) {
        if (!fork())
            return pool->value = 7, 0;
        wait(NULL);
        if (write(ends[1], "", 1) == 1)
            fork_readers(false);
        return 0;
    }
    poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, -1); /* and receives nothing */
    fork_readers(true);
    return 0;
}

int main(int argc, char **argv) {
    int ends[2], file = argc == 3 ? open(argv[1], O_RDWR | O_CREAT, 0666) : -1;
    if (file < 0 || ftruncate(file, 4096) || pipe(ends))
        errx(2, "usage: newborn POOL SCENE");
    pool = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!strcmp(argv[2], "cousins"))
        return start_cousins(ends);
    if (!strcmp(argv[2], "prepared"))
        publish();
    if (!strcmp(argv[2], "vouched")) {
        if (!fork())
            return publish(), 0;
        for (; !pool->flag; usleep(1000))
            _mm_clflush((void *)pool);
    }
    char byte;
    if (!fork())
        return read(ends[0], &byte, 1) != 1 || pool->value != 7; /* load: value */
    if (!strcmp(argv[2], "late"))
        publish();
    if (write(ends[1], "", 1) != 1)
        err(1, "write");
    while (wait(NULL) > 0)
        continue;
}
