/* lmdb_store FILE [nosync]: reads "put KEY LENGTH" and "dump", and answers after each commit. */
#include <err.h>
#include <lmdb.h>
#include <stdio.h>
#include <string.h>

static void check(int status) {
    if (status)
        errx(1, "%s", mdb_strerror(status));
}

static void dump(MDB_txn *transaction, MDB_dbi table) {
    MDB_cursor *cursor;
    MDB_val key, value;
    check(mdb_cursor_open(transaction, table, &cursor));
    while (!mdb_cursor_get(cursor, &key, &value, MDB_NEXT)) {
        unsigned sum = 0;
        for (size_t i = 0; i < value.mv_size; i++)
            sum = sum * 31 + ((unsigned char *)value.mv_data)[i];
        printf("%.*s %zu %u\n", (int)key.mv_size, (char *)key.mv_data, value.mv_size, sum);
    }
}

int main(int count, char **words) {
    MDB_env *store;
    check(mdb_env_create(&store));
    check(mdb_env_open(store, words[1], MDB_NOSUBDIR | (count > 2 ? MDB_NOSYNC : 0), 0644));
    for (char line[100], key[100]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        static char value[9000];
        MDB_txn *transaction;
        MDB_dbi table;
        size_t length;
        check(mdb_txn_begin(store, NULL, 0, &transaction));
        check(mdb_dbi_open(transaction, NULL, 0, &table));
        if (sscanf(line, "put %s %zu", key, &length) == 2 && length <= sizeof value) {
            MDB_val name = {strlen(key), key}, data = {length, memset(value, *key, length)};
            check(mdb_put(transaction, table, &name, &data, 0));
        } else {
            dump(transaction, table);
        }
        check(mdb_txn_commit(transaction));
        puts("ok");
    }
    mdb_env_close(store);
    return 0;
}
