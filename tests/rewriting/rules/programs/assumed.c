/* usage: assumed CASE POOL. Idioms for the rules that need an assumption or the whole program.
 * It prints a digest of the pool. */
#include <fcntl.h>
#include <immintrin.h>
#include <libpmem.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))
enum { SIZE = 1 << 16 };
static char source[SIZE];

KEPT static void flush_line(char *line) { _mm_clflush(line); }
KEPT static void skip_line(char *line) { line[1] = 1; }
static void (*volatile flusher)(char *) = flush_line;

KEPT static void copy(char *to, const char *from, size_t size) {
    memcpy(to, from, size);
    for (char *line = (char *)((uintptr_t)to & -64); line < to + size; line += 64)
        _mm_clwb(line);
    _mm_sfence();
}

KEPT static void move(char *to, const char *from, size_t size) {
    memmove(to, from, size);
    pmem_persist(to, size);
}

KEPT static void set(char *to, int byte, size_t size) {
    memset(to, byte, size);
    pmem_flush(to, size);
    pmem_drain();
}

KEPT static long copy_and_sum(char *to, size_t size) {
    long sum = 0;
    memcpy(to, source, size);
    pmem_persist(to, size);
    for (size_t at = 0; at < size; at++)
        sum += ((volatile char *)to)[at];
    return sum;
}

KEPT static void through_pointer(char *start) {
    void (*flush)(char *) = flusher;
    for (int line = 0; line < 8; line++)
        flush(start + 64 * line);
    _mm_sfence();
}

KEPT static void use(void *address) { __asm__ volatile("" ::"r"(address) : "memory"); }

KEPT static void escaped(char *start, size_t size) {
    size_t at;
    use(&at);
    for (at = 0; at < size; at += 64)
        _mm_clflush(start + at);
    _mm_sfence();
    use(&at);
}

KEPT static void variable_array(char *start, size_t size) {
    char array[size];
    use(array);
    for (size_t at = 0; at < size; at += 8)
        _mm_clflush(start + at);
    _mm_sfence();
}

KEPT static void each_word(long *words, long count) {
    for (long at = 0; at < count; at++) {
        words[at] = at;
        _mm_clwb(words + at);
    }
    _mm_sfence();
}

KEPT static void two_commits(long *words) {
    words[0] = 1;
    _mm_mfence(), _mm_clflush(words), _mm_mfence();
    words[1] = 2;
    _mm_mfence(), _mm_clflush(words + 1), _mm_mfence();
}

KEPT static void stream_then_commit(long long *words) {
    _mm_stream_si64(words, 1);
    _mm_sfence();
    words[8] = 1;
    _mm_clwb(words + 8);
    _mm_sfence();
}

KEPT static long work_between(volatile long *word, long seed) {
    *word = seed;
    __asm__ volatile(".rept 12; imul %0, %0; inc %0; .endr" : "+r"(seed));
    _mm_clwb((void *)word);
    _mm_sfence();
    __asm__ volatile(".rept 12; imul %0, %0; inc %0; .endr" : "+r"(seed));
    return word[8] = seed;
}

int main(int count, char **words) {
    int file = count == 3 ? open(words[2], O_RDWR | O_CREAT | O_TRUNC, 0666) : -1;
    if (ftruncate(file, SIZE) != 0)
        return 2;
    char *pool = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (int at = 0; at < SIZE; at++)
        source[at] = at * 7 + at / 251;
#define CASE(name) if (strcmp(words[1], name) == 0)
    CASE("copy") copy(pool, source, 4096);
    CASE("ragged") copy(pool + 24, source, 4096);
    CASE("short") copy(pool, source, 128);
    CASE("move") move(pool, source, 4096);
    CASE("overlapping") move(pool, pool + 64, 4096);
    CASE("set") set(pool, 7, 4096);
    CASE("read-back") copy_and_sum(pool, 4096);
    CASE("deep") pool[0] = 1, pmem_deep_flush(pool, 128), pmem_persist(pool, 128);
    CASE("other-pointer") pool[0] = 1, flusher = skip_line, through_pointer(pool);
    CASE("pointer") pool[0] = 1, through_pointer(pool);
    CASE("escaped") pool[0] = 1, escaped(pool, 512);
    CASE("variable-array") pool[0] = 1, variable_array(pool, 512);
    CASE("each-word") each_word((long *)pool, 64);
    CASE("two-commits") two_commits((long *)pool);
    CASE("stream") stream_then_commit((long long *)pool);
    CASE("work") work_between((long *)pool, 3);
    CASE("random") for (unsigned n = 0, seed = 1; n < 300; n++, seed = seed * 1103515245 + 12345) {
        size_t at = (seed >> 8) % 30000 & (n & 4 ? -64 : -1),
               size = (seed >> 16) % 5000 & (n & 8 ? -64 : -1);
        n % 4 == 0   ? copy(pool + at, source + n, size)
        : n % 4 == 1 ? set(pool + at, n, size)
                     : move(pool + at, n & 1 ? source : pool + at + n * 9, size);
    }
    unsigned long digest = 0;
    for (int at = 0; at < SIZE; at++)
        digest = digest * 31 + pool[at];
    printf("%lx\n", digest);
}
