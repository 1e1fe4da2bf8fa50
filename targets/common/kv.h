/* The key-value interface. Each program links one index that defines these names.
 *
 * Keys are 64-bit and never 0; values are any 64 bits. An operation is atomic across a power cut,
 * and durable once it returns. An index is used by one thread at a time. */
#ifndef TARGETS_KV_H
#define TARGETS_KV_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

#ifdef __cplusplus
extern "C" {
#endif

struct kv;

struct kv_pair {
    uint64_t key;
    uint64_t value;
};

/* Whether kv_scan works. */
extern const bool kv_ordered;

/* The size of a pool that holds this many keys. */
size_t kv_pool_bytes(uint64_t keys);

/* Formats a pool of zeros. Of any other pool, checks the whole structure and finishes what a crash
 * interrupted. Returns NULL, with the cause in *error, for a foreign or damaged pool. */
struct kv *kv_open(struct pool pool, const char **error);
void kv_close(struct kv *kv);

/* Inserts or updates. Returns false, with every pair as it was, when the pool is full. */
bool kv_put(struct kv *kv, uint64_t key, uint64_t value);
bool kv_get(struct kv *kv, uint64_t key, uint64_t *value);
bool kv_remove(struct kv *kv, uint64_t key);

/* Copies up to `limit` pairs whose keys are at least `from`, in order, and returns how many. */
size_t kv_scan(struct kv *kv, uint64_t from, size_t limit, struct kv_pair *pairs);

/* How many pairs kv_open found. */
uint64_t kv_recovered_pairs(const struct kv *kv);

#ifdef __cplusplus
}
#endif
#endif
