/* usage: appender HABIT [unflushed]. A list of numbers, which takes `add NUMBER` and `get`. */
#define _GNU_SOURCE
#include <sys/wait.h>

#include "pool.h"

enum { PAGE = 4096, STRIDE = PAGE / sizeof(uint64_t) };

static const char *habit;
static int file, is_unflushed;
static uint64_t *count;

static int is(const char *name) { return strcmp(habit, name) == 0; }

static uint64_t *entry(uint64_t index) { return count + STRIDE * (index + 1); }

static void resize(uint64_t entries) {
    if (ftruncate(file, (entries + 1) * PAGE))
        exit(9);
}

static void fill(uint64_t value) {
    store(entry(*count), value); /* entry */
    if (!is_unflushed)
        clflush(entry(*count));
}

static void add(uint64_t value) {
    if (is("resizes"))
        resize(*count + 1);
    if (!is("forks"))
        fill(value);
    else if (fork())
        wait(NULL);
    else
        fill(value), _exit(0);
    store(count, *count + 1);
    clflush(count);
    if (is("turns")) {
        store(&count[2], *count);
        clflush(count);
    }
}

static void clear(void) {
    if (is_unflushed)
        resize(0);
    store(count, 0);
    clflush(count);
    resize(0);
}

static uint64_t sum(void) {
    uint64_t total = 0;
    for (uint64_t i = 0; i < *count; i++)
        total += *entry(i) + 100;
    return total;
}

/* 1 for the first caller only, even in a private view: the test fills the FIFO. */
static uint64_t seed(void) { return read(open("once", O_RDONLY | O_NONBLOCK), &(char){0}, 1) == 1; }

int main(int argc, char **argv) {
    habit = argv[1], is_unflushed = argc > 2;
    file = open("pool", O_RDWR | O_CREAT, 0644);
    if (!lseek(file, 0, SEEK_END))
        resize(is("resizes") ? 0 : 8);
    count = mmap(NULL, 9 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    uint64_t pages = lseek(file, 0, SEEK_END) / PAGE;
    if (is("resizes") && *count && pages > *count + 2)
        return reject("too long");
    if (is("seeded") && !count[1]) {
        store(&count[1], 1 + seed());
        clflush(count);
    }
    for (char line[80]; fgets(line, sizeof line, stdin);) {
        if (*line == 'a')
            add(atoi(line + 3));
        else if (*line == 'c')
            clear();
        else
            fprintf(is("mutters") ? stderr : stdout, "%lu\n", sum() + count[1]);
    }
    if (is("turns"))
        printf(count[2] == *count ? "%lu 0\n" : "0 %lu\n", *count);
    if (is("dumps")) {
        printf("sum %lu\n", sum());
        for (uint64_t i = 0; i < *count; i++)
            printf("entry %lu\n", i);
    }
    return 0;
}
