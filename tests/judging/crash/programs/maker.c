/* usage: maker direct|rename|link|manifest. A counter that refuses a pool which is not whole, and
 * makes one in place, under another name, or after a manifest that must not be empty. */
#include "pool.h"

enum { MAGIC = 77 };

static void set(uint64_t *word, uint64_t value) {
    store(word, value);
    clflush(word);
}

static int has_manifest(void) {
    struct stat status;
    if (stat("manifest", &status) == 0)
        return status.st_size > 0;
    int file = open("manifest", O_WRONLY | O_CREAT, 0644); /* manifest */
    return write(file, "pool\n", 5) == 5;
}

int main(int count, char **words) {
    const char *way = words[count - 1];
    if (!strcmp(way, "manifest") && !has_manifest())
        return reject("the manifest is empty");
    if (access("pool", F_OK) != 0) {
        set(map_pool(strcmp(way, "direct") ? "pool.new" : "pool"), MAGIC);
        if (strcmp(way, "direct") && (strcmp(way, "link") ? rename : link)("pool.new", "pool"))
            return 9;
    }
    uint64_t *pool = map_pool("pool");
    if (pool[0] != MAGIC)
        return reject("the pool is not whole");
    for (char line[80]; fgets(line, sizeof line, stdin); printf("%lu\n", pool[8]))
        if (*line == 'a')
            set(&pool[8], pool[8] + 1);
    return 0;
}
