/* One mfence completes both an invalidation and a writer's flush. */
#include "stepper.h"
#include <stdio.h>

#define OPAQUE static __attribute__((noinline))
#define FLUSH(p) __builtin_ia32_clflush(p)
#define WORD(p) (*(volatile long *)(p))
#define REMOTE (pm + 512)

const char purpose[] = "persistent";

OPAQUE void fence(void) { __builtin_ia32_mfence(); }
OPAQUE void drop(void *p) { FLUSH(p); }
static void (*volatile chosen_drop)(void *) = drop;

/* The call keeps it from being copied into its callers. */
OPAQUE void commit(void *p) {
    __builtin_ia32_sfence(), WORD(p) = 1, FLUSH(p), __builtin_ia32_mfence();
    if (shared[0])
        puts("committed");
}

CASE(reads_behind_a_fence_helper) {
    return chosen_drop(REMOTE), WORD(pm) = 1, FLUSH(pm), fence(), WORD(REMOTE);
}

CASE(reads_behind_a_writers_helper) { return FLUSH(REMOTE), commit(far), WORD(REMOTE); }

CASE(reads_behind_an_sfence_too) {
    FLUSH(REMOTE), __builtin_ia32_sfence();
    return WORD(pm) = 1, FLUSH(pm), __builtin_ia32_mfence(), WORD(REMOTE);
}

CASE(writes) { return WORD(pm) = 1, FLUSH(pm), fence(), WORD(REMOTE); }
