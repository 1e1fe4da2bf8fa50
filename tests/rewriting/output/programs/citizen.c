/* Looks at its own file and stack, as crash reporters, self-extractors and profilers do. */
#define _GNU_SOURCE
#include <immintrin.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static char *pages;

#ifdef BACKTRACE
int BACKTRACE(void **frames, int most);
static void *volatile wanted;

static void on_fault(int number) {
    void *frames[32];
    for (int count = BACKTRACE(frames, 32); count--;)
        if (frames[count] == wanted)
            _exit(0);
    _exit(number);
}
#endif

__attribute__((noinline)) static void persist(char *start, size_t size) {
    for (size_t at = 0; at < size; at += 64)
        _mm_clflush(start + at);
    _mm_mfence();
}

__attribute__((noinline)) static void update(size_t size) {
#ifdef BACKTRACE
    wanted = __builtin_return_address(0);
    signal(SIGSEGV, on_fault);
    size *= 2;
#endif
    pages[0] = 1;
    persist(pages, size);
    pages[1] = 1;
}

static int print_notes(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    for (const ElfW(Phdr) *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++)
        for (size_t at = 0; part->p_type == PT_NOTE && at < part->p_memsz;) {
            const ElfW(Nhdr) *note = (void *)(file->dlpi_addr + part->p_vaddr + at);
            printf("note %u\n", note->n_type);
            at += sizeof *note + (note->n_namesz + 3) / 4 * 4 + (note->n_descsz + 3) / 4 * 4;
        }
    return 1;
}

int main(int count, char **words) {
    pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + 4096, 4096, PROT_NONE);
    update(4096);
    dl_iterate_phdr(print_notes, NULL);
    char tail[8] = "";
    FILE *self = fopen("/proc/self/exe", "rb");
    if (count > 1 && words[1] && (fseek(self, -7, SEEK_END) || fread(tail, 7, 1, self) != 1))
        return 1;
    puts(tail);
}
