/* Usage: masked POOL AT | masked POOL check. A masked store that is never flushed, in a pool with
 * no page after it. */
#include <fcntl.h>
#include <immintrin.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096 };

__attribute__((noinline)) static void put(char *pool, long at, int words) {
    __m256i mask = _mm256_cmpgt_epi64(_mm256_set1_epi64x(words), _mm256_set_epi64x(3, 2, 1, 0));
    _mm256_maskstore_epi64((long long *)(pool + at), mask, _mm256_set1_epi8('x'));
    __asm__ volatile("" ::: "memory");
    *(volatile long *)pool = at;
    _mm_clflush(pool);
    _mm_sfence();
}

int main(int argc, char **argv) {
    char *pool = mmap(NULL, 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mmap(pool, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, open(argv[1], O_RDWR), 0);
    long at = *(long *)pool;
    if (strcmp(argv[2], "check") == 0)
        return at && memcmp(pool + at, "xxxxxxxxxxxxxxxx", 16);
    put(pool, atol(argv[2]), argc - 1);
    return 0;
}
