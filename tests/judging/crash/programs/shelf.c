/* usage: shelf POOL [FAULT...]. A store that reads "put K V", "move K" and "get K" a line at a
 * time. Each fault is a crash bug, or a habit that no script can test. */
#include <fcntl.h>
#include <immintrin.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef WITH_LIBPMEM
#include <libpmem.h>
#endif

enum { KEYS = 16 };

/* A key has two copies, and `current` says which holds: 1, 2, or 0 for none. */
static struct entry {
    _Alignas(64) volatile uint64_t current;
    struct copy {
        _Alignas(64) char text[160];
        _Alignas(64) volatile uint64_t value;
        _Alignas(64) volatile uint64_t square;
        _Alignas(64) volatile uint64_t length;
    } copies[2];
    _Alignas(64) volatile uint64_t here;
    _Alignas(64) volatile uint64_t there;
    _Alignas(64) volatile uint64_t stamps[2]; /* `here` says which holds */
} * entries;

static char **faults;

static int has(const char *fault) {
    for (char **each = faults; *each; each++)
        if (strcmp(*each, fault) == 0)
            return 1;
    return 0;
}

#ifdef WITH_LIBPMEM
#define persist(start, size) pmem_persist((const void *)(start), size)
#else
__attribute__((noinline)) static void persist(const volatile void *start, size_t size) {
    for (size_t at = 0; at < size; at += 64)
        _mm_clflush((const char *)start + at);
    _mm_sfence();
}
#endif

__attribute__((noinline)) static void put(struct entry *entry, uint64_t value) {
    struct copy *copy = &entry->copies[entry->current == 1];
    size_t length = 100 + value % 50;
    memset(copy->text, 'a' + value % 26, length); /* text */
    if (!has("unflushed-text"))
        persist(copy->text, length); /* text persist */
    copy->length = length;
    persist(&copy->length, 8); /* length persist */
    if (has("wasteful"))
        persist(&copy->length, 8); /* needless persist */
    copy->value = value;           /* value */
    if (!has("late-value"))
        persist(&copy->value, 8);
    copy->square = value * value; /* square */
    __asm__ volatile("clwb %0" ::"m"(copy->square) : "memory");
    if (!has("unfenced-square"))
        _mm_sfence();
    entry->current = copy - entry->copies + 1; /* commit */
    if (has("late-value"))
        persist(&copy->value, 8);
    if (!has("unflushed-commit"))
        persist(&entry->current, 8); /* commit persist */
}

/* The two counts must always be equal. */
__attribute__((noinline)) static void move(struct entry *entry) {
    if (has("two-counts")) {
        if (has("late-stamp"))
            entry->stamps[(entry->here + 1) % 2] = entry->here + 1; /* stamp */
        entry->here++;                                              /* first count */
        persist(&entry->here, 8);
        if (has("late-stamp"))
            persist(entry->stamps, sizeof entry->stamps);
        entry->there++;
        persist(&entry->there, 8);
    }
}

static void get(const struct entry *entry) {
    const struct copy *copy = &entry->copies[entry->current == 2];
    if (entry->current)
        printf("%lu %lu %.*s ", copy->value, copy->square, (int)copy->length, copy->text);
    printf("%lu %lu %lu\n", entry->here, entry->there, entry->stamps[entry->here % 2]);
    while (has("hangs") && entry->here != entry->there)
        pause();
}

static void carry_out(const char *line) {
    uint64_t key, value;
    if (sscanf(line, "put %lu %lu", &key, &value) == 2)
        put(&entries[key % KEYS], value), puts("ok");
    else if (sscanf(line, "move %lu", &key) == 1)
        move(&entries[key % KEYS]), puts("moved");
    else if (sscanf(line, "get %lu", &key) == 1)
        get(&entries[key % KEYS]);
    if (has("timed"))
        printf("took %llu\n", __builtin_ia32_rdtsc());
}

int main(int count, char **words) {
    faults = words + 2;
    int file =
        count < 2 ? -1 : open(words[1], O_RDWR | O_CREAT | (has("forgets") ? O_TRUNC : 0), 0666);
    if (ftruncate(file, KEYS * sizeof *entries) != 0)
        return 2;
    entries = mmap(NULL, KEYS * sizeof *entries, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (has("greets")) {
        printf("process %d found %lu\n", getpid(), entries[1].copies[0].value);
        fflush(stdout);
    }
    if (has("deaf"))
        return put(entries, 1), 0;
    char line[80], held[80] = "";
    while (fgets(line, sizeof line, stdin)) {
        carry_out(has("looks-ahead") ? held : line);
        strcpy(held, line);
    }
    if (has("looks-ahead"))
        carry_out(held);
    return 0;
}
