/* Makes its magic number durable before its layout, so a crash leaves a pool that never opens.
 * usage: creation stores|write|check POOL */
#include <fcntl.h>
#include <immintrin.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
enum { PAGE = 512, BYTES = 4 * PAGE * 8, MAGIC = 77 };
static void persist(volatile void *a) {
    _mm_clflush((void *)a);
    _mm_mfence();
}
int main(int c, char **v) {
    int fd = open(v[c - 1], O_RDWR | O_CREAT, 0666);
    struct stat s;
    fstat(fd, &s);
    if (!s.st_size && *v[1] == 'c')
        return 0;
    if (!s.st_size && *v[1] == 's' && ftruncate(fd, BYTES))
        return 2;
    static long first[4 * PAGE] = {[0] = MAGIC, [3 * PAGE] = 1};
    if (!s.st_size && *v[1] == 'w' && (write(fd, first, BYTES) != BYTES || fsync(fd)))
        return 2;
    volatile long *p = mmap(0, BYTES, 3, MAP_SHARED, fd, 0);
    if (p[0] != MAGIC) {
        if (*v[1] == 'c')
            return 0;
        p[0] = MAGIC; /* magic */
        persist(p);
        p[3 * PAGE] = 1;
        persist(p + 3 * PAGE);
    }
    if (p[3 * PAGE] != 1)
        return puts("invalid database"), 1;
    if (*v[1] == 'c')
        return 0;
    setvbuf(stdout, 0, _IOLBF, 0);
    for (char l[80]; fgets(l, sizeof l, stdin); printf("%ld\n", p[PAGE]))
        if (*l == 'a')
            p[PAGE]++, persist(p + PAGE);
}
