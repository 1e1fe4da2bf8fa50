/* Two functions that each fail to flush what they store through one setter. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
static long *pool;
static void set(long *p, long v) { *p = v; }      /* like a C++ operator= at -O0 */
static void put_a(long v) { set(pool, v); }       /* bug 1: no flush */
static void put_b(long v) { set(pool + 256, v); } /* bug 2: no flush */
int main(int argc, char **argv) {
    int fd = open(argv[argc - 1], O_RDWR | O_CREAT, 0600);
    if (ftruncate(fd, 4096))
        return 2;
    pool = mmap(0, 4096, 3, MAP_SHARED, fd, 0);
    char line[64];
    long v;
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "a %ld", &v) == 1)
            put_a(v), puts("ok");
        else if (sscanf(line, "b %ld", &v) == 1)
            put_b(v), puts("ok");
        else
            printf("%ld %ld\n", pool[0], pool[256]);
        fflush(stdout);
    }
}
