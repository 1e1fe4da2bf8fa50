/* For an index whose whole state is in its heap: index.c opens and closes it. */
#ifndef TARGETS_INDEX_H
#define TARGETS_INDEX_H

#include "heap.h"
#include "kv.h"

struct kv {
    struct heap heap;
    uint64_t recovered_pairs;
};

extern const char index_magic[];

/* Formats or recovers. Returns the cause of a failure, or NULL. */
const char *index_start(struct kv *kv);

#endif
