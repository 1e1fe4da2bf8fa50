/* Programs that know nothing of windows. Each prints a dot for every write that it has synced. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <libpmemobj.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RECORD = 1000, ROWS = 64 };

struct table {
    long count;
    long rows[ROWS][512];
};

static void must(int holds) {
    if (!holds)
        _exit(errno == ENOSPC ? 28 : 1);
}

static void append(int file, long count) {
    static const char record[RECORD];
    while (count--)
        must(write(file, record, RECORD) == RECORD && fdatasync(file) == 0 &&
             write(1, ".", 1) == 1);
}

static int transact(const char *path, long count) {
    PMEMobjpool *pool = pmemobj_open(path, NULL);
    must(pool != NULL);
    struct table *table = pmemobj_direct(pmemobj_root(pool, sizeof *table));
    while (count--) {
        long *row = table->rows[table->count % ROWS];
        must(!pmemobj_tx_begin(pool, NULL, TX_PARAM_NONE));
        pmemobj_tx_add_range_direct(&table->count, sizeof(long));
        pmemobj_tx_add_range_direct(row, sizeof(long));
        *row = ++table->count;
        pmemobj_tx_commit();
        must(!pmemobj_tx_end() && write(1, ".", 1) == 1);
    }
    printf("%ld\n", table->count);
    return table->count && table->rows[(table->count - 1) % ROWS][0] != table->count;
}

int main(int count, char **words) {
    const char *then = count > 3 ? words[3] : "";
    if (strcmp(words[1], "pool") == 0)
        return transact("pool", atol(words[2]));
    int file = open("log", O_RDWR | O_CREAT | O_APPEND, 0666);
    append(strcmp(then, "dup") == 0 ? dup(file) : file, atol(words[2]));
    if (strcmp(then, "rename") == 0)
        must(rename("log", "old") == 0 && link("old", "log") == 0);
    if (strcmp(then, "other") == 0)
        must(fsync(open("other", O_WRONLY | O_CREAT, 0666)) == 0);
    if (strcmp(then, "exec") == 0)
        execlp("sh", "sh", "-c", "kill -9 $$", NULL);
    if (strcmp(then, "fork") == 0 && fork() == 0)
        append(file, 5), exit(0);
    wait(NULL);
    if (strcmp(then, "stdio") == 0) {
        FILE *stream = fdopen(file, "a");
        must(fprintf(stream, "%*s", RECORD, "") > 0 && !fflush(stream) && !fsync(file) &&
             write(1, ".", 1));
    }
    if (strcmp(then, "overwrite") == 0) {
        FILE *stream = fopen("log", "r+");
        must(fprintf(stream, "%*s", atoi(words[2]) * RECORD, "") > 0 && !fflush(stream));
        append(file, 1);
    }
    if (strcmp(then, "rewrite") == 0) {
        FILE *stream = fopen("log", "r+");
        must(fputc('x', stream) != EOF && !fflush(stream) && !fsync(file));
    }
    if (strcmp(then, "read") == 0) {
        char *mapped = mmap(NULL, RECORD, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        must(read(open(words[0], O_RDONLY), mapped, 4) == 4 && !msync(mapped, 4, MS_SYNC));
    }
    if (strcmp(then, "exit") == 0 || strcmp(then, "dup") == 0)
        return 0;
    return raise(strcmp(then, "term") == 0 ? SIGTERM : SIGKILL);
}
