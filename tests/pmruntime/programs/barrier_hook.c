/* DROP_BARRIER=FUNCTION:LINE removes the fence of one barrier. DIE_EVERY=N makes each Nth barrier
 * fail before it flushes, as if its process had died there. */
#include "barrier_hook.h"

#include <stdio.h>
#include <stdlib.h>

_Thread_local long barriers_seen;

enum barrier_fault barrier_fault_at(const char *function, int line) {
    const char *dropped = getenv("DROP_BARRIER"), *period = getenv("DIE_EVERY");
    barriers_seen++;
    /* Erasing is one non-temporal store, and a real death would drain it. */
    if (period && barriers_seen % atoi(period) == 0 && strcmp(function, "pmr_pool_erase") != 0)
        return BARRIER_DIES;
    if (!dropped)
        return BARRIER_SOUND;
    char site[80];
    snprintf(site, sizeof site, "%s:%d", function, line);
    return strcmp(site, dropped) == 0 ? BARRIER_DROPPED : BARRIER_SOUND;
}
