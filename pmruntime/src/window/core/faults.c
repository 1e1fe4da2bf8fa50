/* A page of a pool is read-only until the window has room for it, so its first store faults. */
#include "core.h"

/* Each island of writable units costs two of the 65,530 mappings that a process may have. */
enum { MOST_ISLANDS = 8192, FAULT_WAS_A_WRITE = 2 };

size_t pmri_unit_bytes(size_t pool_bytes, size_t window_bytes) {
    size_t unit = PAGE_BYTES;
    while (pool_bytes / 2 / unit > MOST_ISLANDS && window_bytes / unit > MOST_ISLANDS)
        unit *= 2;
    return unit;
}

struct stream *pmri_follow_stream(struct stream streams[STREAMS], size_t first) {
    size_t found = 0;
    while (found < STREAMS - 1 && streams[found].next != first)
        found++;
    size_t wanted = streams[found].next == first ? 2 * streams[found].length : 0;
    /* Scattered faults pass through the back half, where they cannot push a proven stream out. */
    size_t place = wanted ? 0 : STREAMS / 2;
    for (; found > place; found--)
        streams[found] = streams[found - 1];
    streams[place] = (struct stream){first, wanted ? wanted : 1};
    return &streams[place];
}

bool pmri_is_refused_store(const siginfo_t *info, const ucontext_t *context) {
    return info->si_signo == SIGSEGV && info->si_code == SEGV_ACCERR &&
           context->uc_mcontext.gregs[REG_ERR] & FAULT_WAS_A_WRITE;
}
