/* Stores of YCSB's records, which differ in how they make a write durable. */
#pragma once

#include <pmruntime.h>

enum { FIELDS = 10, FIELD_BYTES = 100, RECORD_BYTES = FIELDS * FIELD_BYTES };

/* A new value for one field or, with `count` FIELDS, a new record. */
struct change {
    uint64_t record;
    uint32_t first, count;
    char bytes[RECORD_BYTES];
};

/* What a run will ask of a store. None reclaims space, so each is sized for all of it. */
struct plan {
    const char *path;
    size_t records, inserts, updates, window_size;
    size_t loaded; /* the inserts of the first phase */
};

struct store {
    const char *name;
    /* Returns the store's pool, if it has one. */
    pmr_pool *(*open)(const struct plan *plan);
    void (*read)(uint64_t record, char *bytes);
    void (*write)(const struct change *change);
};

/* Ends with a null name. */
extern const struct store stores[];
