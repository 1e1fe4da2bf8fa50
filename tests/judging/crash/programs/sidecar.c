/* sidecar POOL WAY: saves each value in an ordinary file, and then commits it with a count in PM.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <immintrin.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

enum { TEXT = 40 };

static const char *way;

static int is(const char *name) { return strcmp(way, name) == 0; }

static long must(long result) {
    if (result < 0)
        err(1, "%s", way);
    return result;
}

static void *map(int file) {
    must(ftruncate(file, TEXT));
    return mmap(NULL, TEXT, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static void save(const char *name, const char *text) {
    char link[TEXT];
    unlink(name);
    if (is("symlink"))
        return (void)must(symlink(text, name));
    int stage = must(open(".", O_TMPFILE | O_RDWR, 0666));
    must(pwrite(stage, text, strlen(text), 0));
    must(fsync(stage));
    snprintf(link, sizeof link, "/proc/self/fd/%d", stage);
    if (is("tmpfile"))
        return (void)must(linkat(AT_FDCWD, link, AT_FDCWD, name, AT_SYMLINK_FOLLOW));
    int file = must(open(name, O_RDWR | O_CREAT, 0666));
    if (is("copy"))
        must(copy_file_range(stage, NULL, file, NULL, TEXT, 0));
    else if (is("sendfile"))
        must(sendfile(file, stage, NULL, TEXT));
    else if (is("mapped"))
        strcpy(map(file), text);
    else
        must(write(file, text, strlen(text)));
    must(is("unsynced") ? 0 : is("syncfs") ? syncfs(file) : fsync(file));
}

int main(int count, char **words) {
    way = words[count - 1];
    const char *folder = is("renamed") ? "new/inner" : ".";
    if (is("renamed"))
        rename("old", "new"), must(fsync(must(open(".", O_RDONLY))));
    long *saved = map(must(open(words[1], O_RDWR | O_CREAT, 0666)));
    for (char line[TEXT], name[TEXT]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        if (strcmp(line, "list\n") != 0) {
            snprintf(name, sizeof name, "%s/value%ld", folder, *saved);
            save(name, line);
            must(fsync(must(open(folder, O_RDONLY))));
            ++*saved;
            _mm_clflush(saved);
            puts("ok");
            continue;
        }
        for (long each = -is("renamed"); each < *saved; each++) {
            char text[TEXT] = "";
            snprintf(name, sizeof name, "%s/value%ld", folder, each);
            must(is("symlink") ? readlink(name, text, TEXT - 1)
                               : read(open(name, O_RDONLY), text, TEXT - 1));
            puts(text);
        }
    }
    return 0;
}
