/* A hash table from 64-bit keys to zero-initialised blocks, which it owns. */
#ifndef BENTO_TABLE_H
#define BENTO_TABLE_H

#include <stddef.h>
#include <stdint.h>

struct table_entry {
    uint64_t key;
    void *value; /* NULL in a free entry */
};

struct table {
    struct table_entry *entries;
    size_t capacity, count;
};

void *table_find(const struct table *table, uint64_t key);
/* The block for `key`, made if it is absent. Blocks never move. */
void *table_obtain(struct table *table, uint64_t key, size_t size);
void table_destroy(struct table *table);

#endif
