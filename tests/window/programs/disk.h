/* What the test programs share: their checks, and the controls of the simulated disk. */
#include <pmruntime.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))
#define OK(call) CHECK((call) == PMR_OK)

/* An errno value for each call to fail with, or 0. */
extern atomic_int disk_write_error, disk_sync_error;
/* While it is set, fdatasync does not return. */
extern atomic_bool disk_stalled;
