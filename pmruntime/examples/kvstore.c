/* A crash-safe key-value store: a log of changes in front of a failure-atomic snapshot.
 *
 *     kvstore FILE [put KEY VALUE | get KEY | remove KEY | list]...
 *     kvstore FILE -          the same commands, one a line, from standard input
 *
 * A change costs one append. When the log is full, the table goes to the snapshot page and the log
 * is truncated. A crash between those two is harmless: replaying the log again changes nothing. */
#include <pmruntime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 256, LOG_ENTRIES = 64 };

struct item {
    char key[24]; /* empty in a free slot */
    char value[40];
};

struct change {
    uint64_t slot;
    struct item item;
};

static struct item table[SLOTS];
static pmr_pool *pool;
static pmr_pages *snapshot;
static pmr_log *changes;

static void fail(const char *message) {
    fprintf(stderr, "kvstore: %s\n", message);
    exit(1);
}

static void check(pmr_status status) {
    if (status != PMR_OK)
        fail(pmr_status_message(status));
}

/* Each step of creation is atomic, so after a crash the next run takes up where it stopped. */
static void open_store(const char *path) {
    pmr_pages_config pages = {.page_size = sizeof table, .page_count = 1};
    size_t log_offset = pmr_pages_region_size(&pages);
    size_t log_size = pmr_log_region_size(NULL, LOG_ENTRIES, sizeof(struct change));

    pmr_status status = pmr_pool_open(path, "kvstore", 0, &pool);
    if (status == PMR_ERR_NOT_FOUND)
        status = pmr_pool_create(path, "kvstore", log_offset + log_size, 0, &pool);
    check(status);
    status = pmr_pages_open(pool, 0, &snapshot);
    check(status == PMR_ERR_UNFORMATTED ? pmr_pages_create(pool, 0, &pages, &snapshot) : status);
    status = pmr_log_open(pool, log_offset, &changes);
    if (status == PMR_ERR_UNFORMATTED)
        status = pmr_log_create(pool, log_offset, log_size, NULL, &changes);
    check(status);
}

static void load_table(void) {
    check(pmr_pages_read(snapshot, 0, table, sizeof table));
    struct change change;
    size_t cursor = 0, length;
    pmr_status status;
    while ((status = pmr_log_next(changes, &cursor, &change, sizeof change, &length)) == PMR_OK)
        table[change.slot % SLOTS] = change.item;
    check(status == PMR_END ? PMR_OK : status);
}

static struct item *find(const char *key) {
    for (struct item *item = table; item < table + SLOTS; item++)
        if (strncmp(item->key, key, sizeof item->key) == 0)
            return item;
    return NULL;
}

static void commit(struct item *slot, struct item item) {
    struct change change = {slot - table, item};
    pmr_status status = pmr_log_append(changes, &change, sizeof change);
    if (status == PMR_ERR_FULL) {
        check(pmr_pages_write(snapshot, 0, table, sizeof table));
        check(pmr_log_truncate(changes));
        status = pmr_log_append(changes, &change, sizeof change);
    }
    check(status);
    *slot = item;
    puts("ok");
}

static void put(const char *key, const char *value) {
    struct item item = {"", ""}, *slot = find(key);
    if (!*key || strlen(key) >= sizeof item.key || strlen(value) >= sizeof item.value)
        fail("a key has 1 to 23 bytes, and a value at most 39");
    if (!slot && !(slot = find("")))
        fail("the table is full");
    strcpy(item.key, key);
    strcpy(item.value, value);
    commit(slot, item);
}

static struct item *existing(const char *key) {
    struct item *item = *key ? find(key) : NULL;
    if (!item)
        fail("there is no such key");
    return item;
}

/* Returns how many words the command took. */
static int run(char **words, int count) {
    if (strcmp(words[0], "put") == 0 && count >= 3) {
        put(words[1], words[2]);
        return 3;
    }
    if (strcmp(words[0], "get") == 0 && count >= 2) {
        printf("%.39s\n", existing(words[1])->value);
        return 2;
    }
    if (strcmp(words[0], "remove") == 0 && count >= 2) {
        commit(existing(words[1]), (struct item){"", ""});
        return 2;
    }
    if (strcmp(words[0], "list") != 0)
        fail("the commands are: put KEY VALUE, get KEY, remove KEY, list");
    for (struct item *item = table; item < table + SLOTS; item++)
        if (*item->key)
            printf("%.23s %.39s\n", item->key, item->value);
    return 1;
}

static void run_lines(void) {
    for (char line[256]; fgets(line, sizeof line, stdin);) {
        char *words[3];
        int count = 0;
        while (count < 3 && (words[count] = strtok(count ? NULL : line, " \t\r\n")))
            count++;
        if (count == 2 && !find(words[1]))
            puts("there is no such key");
        else if (count)
            run(words, count);
    }
}

int main(int argc, char **argv) {
    if (argc < 2)
        fail("usage: kvstore FILE [put KEY VALUE | get KEY | remove KEY | list]...");
    setvbuf(stdout, NULL, _IOLBF, 0);
    open_store(argv[1]);
    load_table();
    if (argc == 3 && strcmp(argv[2], "-") == 0)
        run_lines();
    else
        for (int next = 2; next < argc;)
            next += run(argv + next, argc - next);
    pmr_log_close(changes);
    pmr_pages_close(snapshot);
    check(pmr_pool_close(pool));
}
