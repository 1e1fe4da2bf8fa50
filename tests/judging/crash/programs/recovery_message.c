/* Crash-safe. What its recovery prints waits in a buffer until the first answer. */
#include <fcntl.h>
#include <immintrin.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
static void store(volatile long *p, long v) {
    *p = v;
    _mm_clflush((void *)p);
    _mm_sfence();
}
int main(int argc, char **argv) {
    int fd = open(argv[argc - 1], O_RDWR | O_CREAT, 0600);
    if (ftruncate(fd, 4096))
        return 2;
    volatile long *dirty = mmap(0, 4096, 3, MAP_SHARED, fd, 0), *value = dirty + 8,
                  *copy = dirty + 16;
    if (*dirty) {
        puts(
            "recovering"); /* stdout is a pipe, so this stays in the buffer until the first reply */
        store(copy, *value);
        store(dirty, 0);
    }
    char line[64];
    long v;
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "put %ld", &v) == 1) {
            store(dirty, 1);
            store(value, v);
            store(copy, v);
            store(dirty, 0);
            puts("ok");
        } else
            printf("%ld %ld\n", *value, *copy);
        fflush(stdout);
    }
}
