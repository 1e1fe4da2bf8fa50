/* usage: talker HABIT [unflushed]. A crash-safe counter that prints more than its answers, and
 * never flushes its output. */
#define _GNU_SOURCE
#include <sys/ioctl.h>

#include "pool.h"

static const char *habit;

static int is(const char *name) { return strcmp(habit, name) == 0; }

/* True for the first caller only, even in a private view: the test reads the FIFO. */
static int is_first(void) {
    int fifo = open("once", O_RDONLY | O_NONBLOCK);
    return read(fifo, &(char){0}, 1) == 1;
}

/* Takes all the input that is there, as Java's readers do. */
static ssize_t read_greedily(void *cookie, char *buffer, size_t size) {
    ssize_t taken = read(STDIN_FILENO, buffer, size);
    int left = 0;
    for (unsigned long long start = __builtin_ia32_rdtsc();
         __builtin_ia32_rdtsc() - start < 1 << 25;)
        continue;
    if (taken > 0 && !cookie && ioctl(STDIN_FILENO, FIONREAD, &left) == 0 && left)
        taken += read(STDIN_FILENO, buffer + taken, size - taken);
    return taken;
}

int main(int count, char **words) {
    uint64_t *dirty = map_pool("pool"), *total = dirty + 8, was_dirty = *dirty;
    habit = words[1];
    if (is("greedy"))
        stdin = fopencookie(NULL, "r", (cookie_io_functions_t){.read = read_greedily});
    if (is("counts-in-banner"))
        printf("process %d found %lu\n", getpid(), *total);
    if (was_dirty && is("flaky") && is_first())
        return 1;
    if (was_dirty && !is("late-note") && !is("echoes"))
        printf(is("unfinished-line") ? "recovering after %lu... " : "recovering %lu\n", *total);
    for (char line[80]; fgets(line, sizeof line, stdin);) {
        if (is("echoes"))
            fputs(line, stdout), fflush(stdout);
        if (*line == 'a') {
            store(dirty, 1);
            clflush(dirty);
            store(total, *total + 1);
            if (count < 3)
                clflush(total);
            store(dirty, 0);
            clflush(dirty);
        }
        if (!is("silent") && !is("echoes"))
            printf("%lu\n", *total);
        if (was_dirty && is("late-note"))
            printf("mended %lu (slots)\n", was_dirty--);
    }
    if (is("silent"))
        printf("total %lu\n", *total);
    return 0;
}
