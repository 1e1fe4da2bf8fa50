/* Where an index's bytes come from. Linking another pool.c puts the targets on other memory. */
#ifndef TARGETS_POOL_H
#define TARGETS_POOL_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct pool {
    char *base; /* aligned to a cache line at least */
    size_t bytes;
};

/* Maps a file. One that is missing or empty first becomes `bytes` zeros, unless `bytes` is 0.
 * Returns the cause of a failure, or NULL. */
const char *pool_open(const char *path, size_t bytes, struct pool *pool);

/* Takes the page faults now, so that a timed run does not. */
void pool_prefault(struct pool pool);

void pool_close(struct pool pool);

#ifdef __cplusplus
}
#endif
#endif
