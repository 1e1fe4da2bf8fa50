/* stamped POOL: zeroes the pool, and persists 100 values from one site. The first is a time. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <x86intrin.h>

enum { SIZE = 1 << 18 };

int main(int count, char **words) {
    int file = open(words[count - 1], O_RDWR | O_CREAT, 0666);
    if (ftruncate(file, SIZE) != 0)
        return 1;
    long *pool = memset(mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), 0, SIZE);
    for (long each = 0; each < 100; each++) {
        pool[8 * each] = each ? each * STEP : (long)__rdtsc();
        _mm_clflush(pool + 8 * each);
    }
    return 0;
}
