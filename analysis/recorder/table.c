#include "table.h"

#include <stdlib.h>

#include "events.h"
#include "supervisor.h"

static struct table_entry *entry_for(const struct table *table, uint64_t key) {
    for (size_t slot = fold(key, 0x9e3779b97f4a7c15);; slot++) {
        struct table_entry *entry = &table->entries[slot & (table->capacity - 1)];
        if (!entry->value || entry->key == key)
            return entry;
    }
}

static void grow(struct table *table) {
    struct table old = *table;
    table->capacity = old.capacity ? old.capacity * 2 : 64;
    table->entries = allocate(table->capacity * sizeof *table->entries);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.entries[i].value)
            *entry_for(table, old.entries[i].key) = old.entries[i];
    free(old.entries);
}

void *table_find(const struct table *table, uint64_t key) {
    return table->capacity ? entry_for(table, key)->value : NULL;
}

void *table_obtain(struct table *table, uint64_t key, size_t size) {
    if (table->count * 2 >= table->capacity)
        grow(table);
    struct table_entry *entry = entry_for(table, key);
    if (!entry->value) {
        *entry = (struct table_entry){key, allocate(size)};
        table->count++;
    }
    return entry->value;
}

void table_destroy(struct table *table) {
    for (size_t i = 0; i < table->capacity; i++)
        free(table->entries[i].value);
    free(table->entries);
    *table = (struct table){0};
}
