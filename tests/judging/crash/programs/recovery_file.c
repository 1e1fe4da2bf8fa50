/* Crash-safe, but its recovery needs room for a backup of 4 MB. */
#include <fcntl.h>
#include <immintrin.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
static void set(volatile long *p, long x) {
    *p = x;
    _mm_clflush((void *)p);
    _mm_mfence();
}
int main(int c, char **v) {
    static char backup[4 << 20];
    int fd = open(v[c - 1], O_RDWR | O_CREAT, 0666);
    if (ftruncate(fd, 4096))
        return 2;
    long *p = mmap(0, 4096, 3, MAP_SHARED, fd, 0);
    if (p[0] && write(creat("backup", 0666), backup, sizeof backup) != sizeof backup)
        return unlink("backup"), 1;
    set(p, 1);
    setvbuf(stdout, 0, _IOLBF, 0);
    for (char l[80]; fgets(l, sizeof l, stdin); printf("%ld\n", p[8]))
        if (*l == 'a')
            set(p + 8, p[8] + 1);
    set(p, 0);
}
