/* Calls into libpmem, or libpmem2 with -DPMEM2, at sizes that reach each of their copy loops. */
#include "stepper.h"

#ifdef PMEM2
#include <err.h>
#include <libpmem2.h>
#include <stdio.h>
#include <unistd.h>

static pmem2_persist_fn pmem_persist;
static pmem2_memmove_fn pmem_memmove;
static pmem2_memset_fn pmem_memset;
enum {
    PMEM_F_MEM_TEMPORAL = PMEM2_F_MEM_TEMPORAL,
    PMEM_F_MEM_NONTEMPORAL = PMEM2_F_MEM_NONTEMPORAL
};

/* libpmem2 hands its functions out only for a mapping. They work on any memory. */
__attribute__((constructor)) static void find_functions(void) {
    struct pmem2_config *config;
    struct pmem2_source *source;
    struct pmem2_map *map;
    FILE *file = tmpfile();
    if (!file || ftruncate(fileno(file), 1 << 16) || pmem2_config_new(&config) ||
        pmem2_config_set_required_store_granularity(config, PMEM2_GRANULARITY_CACHE_LINE) ||
        pmem2_source_from_fd(&source, fileno(file)) || pmem2_map_new(&map, config, source))
        errx(1, "%s", pmem2_errormsg());
    pmem_persist = pmem2_get_persist_fn(map);
    pmem_memmove = pmem2_get_memmove_fn(map);
    pmem_memset = pmem2_get_memset_fn(map);
}
#else
#include <libpmem.h>
#endif

CASE(persist_eight_lines) {
    pmem_persist(pm, 512);
    return 0;
}

#define COPIES(name, flags)                                                                        \
    CASE(name##_forward) { return !pmem_memmove(pm, far, input / 64, flags); }                     \
    CASE(name##_backward) { return !pmem_memmove(far, pm, input / 64, flags); }                    \
    CASE(name##_fill) { return !pmem_memset(pm, 'b', input / 64, flags); }

COPIES(cached, PMEM_F_MEM_TEMPORAL)
COPIES(streamed, PMEM_F_MEM_NONTEMPORAL)
