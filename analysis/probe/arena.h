/* The shared memory through which probes pass events to the collector. It outlives the program,
 * so a crash loses nothing. */
#ifndef BENTO_ARENA_H
#define BENTO_ARENA_H

#include "events.h"

enum { MAX_RINGS = 1024, RING_RECORDS = 1 << 16 };
#define ARENA_MAGIC 0x31616e657261746e

/* What a probe stands before, apart from flushes and fences. As in bento/running/tracers/stubs.py. */
enum probe_kind {
    PROBE_NON_TEMPORAL = 16,
    PROBE_SYSCALL,
    PROBE_AFTER_SYSCALL,
    PROBE_DLOPEN,
    PROBE_DLCLOSE,
};
enum { PROBE_IN_FS = 32, PROBE_IN_GS = 64 };

struct record {
    uint64_t time; /* orders the records of different rings */
    uint64_t address, hash;
    uint32_t site, kind;
};

/* The collector answers only when it has emptied all rings. */
enum need { NEED_NOTHING, NEED_ROOM, NEED_REFRESH, NEED_PATH, NEED_SYSCALL, NEED_DLOPEN };

/* Has one writer: a thread, or a signal handler that interrupted the thread's probe. */
struct ring {
    _Alignas(LINE_BYTES) uint64_t head;
    uint64_t stack; /* near the thread's stack pointer */
    int32_t tid;    /* zero while the ring is free */
    int32_t pid;
    uint32_t layout;
    bool busy, non_temporal, remapping;

    _Alignas(LINE_BYTES) uint64_t tail;
    uint32_t need;
    uint64_t question[4], answer;
    char text[256];
};

struct arena {
    uint64_t magic;
    int32_t collector;
    uint32_t rings_used, threads_lost;
    _Alignas(LINE_BYTES) uint32_t doorbell;
    struct ring rings[MAX_RINGS];
    struct path paths[PATH_SLOTS];
    struct record records[MAX_RINGS][RING_RECORDS];
};

#endif
