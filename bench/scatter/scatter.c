/* Persists records all over the first 64 MB of an existing pool: scatter POOL RECORDS.
 * With one record it also stands for a checker whose recovery writes to the image. */
#include <fcntl.h>
#include <immintrin.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { SPAN = 64 << 20, LINE_WORDS = 8, LINES = SPAN / 64, STRIDE = 40503 };

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: scatter POOL RECORDS\n", stderr);
        return 2;
    }
    uint64_t *pool = mmap(NULL, SPAN, PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
    if (pool == MAP_FAILED) {
        perror(argv[1]);
        return 2;
    }
    for (uint64_t count = 1, last = strtoull(argv[2], NULL, 10); count <= last; count++) {
        uint64_t *record = pool + count * STRIDE % LINES * LINE_WORDS;
        for (int word = 0; word < 4; word++)
            ((volatile uint64_t *)record)[word] += count;
        _mm_clflush(record);
        *(volatile uint64_t *)pool = count;
        _mm_clflush(pool);
    }
    return 0;
}
