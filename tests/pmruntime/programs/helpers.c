/* A program with persistence helpers of its own, to redirect. It writes to the file that it is
 * given, and prints what the helpers return. */
#include <emmintrin.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __clang__
#define HELPER __attribute__((noinline))
#else
#define HELPER __attribute__((noinline, noclone))
#endif

#define FLUSH_RANGE(start, length)                                                                 \
    for (char *line = (char *)((uintptr_t)(start) & -64); line < (start) + (length); line += 64)   \
    _mm_clflush(line)

HELPER void persist(char *start, size_t length) {
    FLUSH_RANGE(start, length);
    _mm_mfence();
}

HELPER void persist_int(char *start, int length) {
    _mm_mfence();
    FLUSH_RANGE(start, length);
    _mm_mfence();
}

HELPER int persist_with_status(char *start, size_t length) {
    persist(start, length);
    return 7;
}

HELPER void persist_line(char *line) {
    _mm_clflush(line);
    _mm_mfence();
}

HELPER void write_back(char *start, size_t length) {
    for (char *line = (char *)((uintptr_t)start & -64); line < start + length; line += 64)
        __asm__ volatile("clflushopt %0" : "+m"(*line));
}

HELPER void drain(void) {
    _mm_sfence();
    _mm_mfence();
}

HELPER void *copy_persist(char *to, const char *from, size_t length) {
    memcpy(to, from, length);
    persist(to, length);
    return to;
}

HELPER void copy(char *to, const char *from, size_t length) {
    write_back(memcpy(to, from, length), length);
}

/* Looks like persist(), and is not. */
HELPER void persist_and_count(char *start, size_t length) {
    ++*start;
    persist(start, length);
}

int main(int argc, char **argv) {
    int fd = open(argv[argc - 1], O_RDWR | O_CREAT, 0600);
    if (ftruncate(fd, 8192) != 0)
        return 1;
    char *pool = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), text[400];
    for (size_t index = 0; index < sizeof text; index++)
        text[index] = (char)(index * 7 + 1);
    static const volatile size_t lengths[] = {1, 8, 13, 64, 200};
    for (int round = 0; round < 5; round++) {
        size_t length = lengths[round];
        char *at = pool + round * 1400 + round % 2 * 3;
        persist(memset(at, 1, length), length);
        persist_int(memset(at + 210, 2, length), (int)length);
        int status = persist_with_status(memset(at + 420, 3, length), length);
        persist_line(memset(at + 630, 4, 1));
        write_back(memset(at + 640, 5, length), length);
        drain();
        char *copied = copy_persist(at + 848, text + round, length);
        copy(at + 1056, text, length);
        drain();
        persist_and_count(at + 1300, length % 7 + 1);
        printf("%d %td\n", status, copied - at);
    }
}
