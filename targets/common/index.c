#include "index.h"

#include <stdlib.h>

struct kv *kv_open(struct pool pool, const char **error) {
    struct kv *kv = calloc(1, sizeof *kv);
    if (!kv) {
        *error = "out of memory";
        return NULL;
    }
    if ((*error = heap_open(&kv->heap, pool, index_magic)) || (*error = index_start(kv))) {
        kv_close(kv);
        return NULL;
    }
    return kv;
}

void kv_close(struct kv *kv) {
    heap_close(&kv->heap);
    free(kv);
}

uint64_t kv_recovered_pairs(const struct kv *kv) { return kv->recovered_pairs; }
