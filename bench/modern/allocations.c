/* Atomic allocations on libpmemobj.
 * Usage: allocations POOL REPLACEMENTS
 *
 * A replacement frees the object in a random slot, and allocates a new one into that slot. */
#include <err.h>
#include <errno.h>
#include <libpmemobj.h>
#include <stdlib.h>

#include "timed.h"

enum { SLOTS = 1 << 18, POOL_BYTES = 128 << 20, ITEM_TYPE = 1 };

static const char LAYOUT[] = "items";

struct item {
    uint64_t slot, stamp, rest[10];
};

static int construct(PMEMobjpool *pool, void *place, void *wanted) {
    *(struct item *)place = *(const struct item *)wanted;
    pmemobj_persist(pool, place, sizeof(struct item));
    return 0;
}

static void replace(PMEMobjpool *pool, PMEMoid *slots, struct item *item) {
    pmemobj_free(&slots[item->slot]);
    if (pmemobj_alloc(pool, &slots[item->slot], sizeof *item, ITEM_TYPE, construct, item) != 0)
        errx(1, "an allocation failed: %s", pmemobj_errormsg());
}

/* The stamp of each slot's last item, or 0 if this run has not replaced it. */
static uint64_t stamps[SLOTS];

static void check(const PMEMoid *slots) {
    for (uint32_t i = 0; i < SLOTS; i++) {
        const struct item *item = pmemobj_direct(slots[i]);
        if (!item || item->slot != i || (stamps[i] && item->stamp != stamps[i]))
            errx(1, "slot %u is wrong", i);
    }
}

int main(int argc, char **argv) {
    long count = argc == 3 ? atol(argv[2]) : 0;
    if (count < 1)
        errx(2, "usage: allocations POOL REPLACEMENTS");
    PMEMobjpool *pool = pmemobj_create(argv[1], LAYOUT, POOL_BYTES, 0666);
    if (!pool && errno == EEXIST)
        pool = pmemobj_open(argv[1], LAYOUT);
    PMEMoid *slots = pool ? pmemobj_direct(pmemobj_root(pool, SLOTS * sizeof *slots)) : NULL;
    if (!slots)
        errx(2, "%s: %s", argv[1], pmemobj_errormsg());
    struct item item = {0};
    for (item.slot = 0; item.slot < SLOTS; item.slot++)
        if (OID_IS_NULL(slots[item.slot]))
            replace(pool, slots, &item);
    /* This also faults the pages in. */
    check(slots);
    uint64_t random = 0;

    double started = cpu_seconds();
    for (long i = 1; i <= count; i++) {
        item.slot = next_random(&random) % SLOTS;
        item.stamp = stamps[item.slot] = i;
        replace(pool, slots, &item);
    }
    print_rate(count, started);
    check(slots);
    pmemobj_close(pool);
    return 0;
}
