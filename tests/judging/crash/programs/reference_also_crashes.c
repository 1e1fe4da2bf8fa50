/* Crash-safe, but it dies of a `pop` with no `put` before it, with or without a crash. */
#include <fcntl.h>
#include <immintrin.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
static void persist(volatile void *p) {
    _mm_clflush((void *)p);
    _mm_sfence();
}
int main(int argc, char **argv) {
    int fd = open(argv[argc - 1], O_RDWR | O_CREAT, 0600);
    if (ftruncate(fd, 4096))
        return 2;
    volatile long *p = mmap(0, 4096, 3, MAP_SHARED, fd, 0), *count = p, *slot = p + 8;
    char line[64];
    long v;
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "put %ld", &v) == 1) {
            slot[*count] = v;
            persist(&slot[*count]);
            ++*count; /* the commit */
            persist(count);
            puts("ok");
        } else {
            volatile long *top = *count ? &slot[*count - 1] : NULL; /* plain bug: pop when empty */
            printf("%ld\n", *top);
        }
        fflush(stdout);
    }
}
