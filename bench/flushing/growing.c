/* Persists with ever more of one thing. Usage: growing events|mappings|files|sites POOL COUNT */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MOST_SITES = 2000 };

/* MOST_SITES copies of one store and its flush, each a function of 16 bytes. */
__asm__(
    ".text; .p2align 4; sites: .rept 2000; incq (%rdi); clflush (%rdi); ret; .p2align 4; .endr");
extern const char sites[];

static long *map(const char *path, long page) {
    int file = open(path, O_RDWR | O_CREAT, 0666);
    if (file < 0 || ftruncate(file, (page + 1) * PAGE) != 0)
        err(1, "%s", path);
    long *words = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, page * PAGE);
    close(file);
    return words;
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: growing events|mappings|files|sites POOL COUNT");
    long *words = map(argv[2], 0);
    for (long number = 0; number < atol(argv[3]); number++) {
        char path[PAGE];
        if (strcmp(argv[1], "mappings") == 0)
            words = map(argv[2], number);
        if (strcmp(argv[1], "files") == 0 && snprintf(path, sizeof path, "%s.%ld", argv[2], number))
            words = map(path, 0);
        long site = strcmp(argv[1], "sites") == 0 ? number % MOST_SITES : 0;
        ((void (*)(long *))(sites + 16 * site))(words);
    }
    return 0;
}
