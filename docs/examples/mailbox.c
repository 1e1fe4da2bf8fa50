/* One host posts a letter and raises a flag, and another collects it. Usage: mailbox POOL
 * With -DRIGHT, the reader invalidates the letter's line too. */
#include <fcntl.h>
#include <immintrin.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile struct {
    _Alignas(64) long letter;
    _Alignas(64) long flag;
} * box;

static void flush(volatile long *address) {
    _mm_clflush((void *)address);
    _mm_mfence();
}

static void post(long letter) {
    box->letter = letter;
    flush(&box->letter);
    box->flag = 1;
    flush(&box->flag);
}

static long collect(void) {
    while (!box->flag)
        flush(&box->flag);
#ifdef RIGHT
    flush(&box->letter);
#endif
    return box->letter;
}

int main(int argc, char **argv) {
    int file = argc == 2 ? open(argv[1], O_RDWR | O_CREAT | O_TRUNC, 0666) : -1;
    if (file < 0 || ftruncate(file, sizeof *box))
        return 2;
    box = mmap(NULL, sizeof *box, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!fork())
        return post(42), 0;
    return collect() != 42 || wait(NULL) < 0;
}
