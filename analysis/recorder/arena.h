/* The shared memory through which the probe, inside each traced process, reaches the collector.
 * It outlives the program, so a crash loses nothing. */
#ifndef BENTO_ARENA_H
#define BENTO_ARENA_H

#include "records.h"

/* Descriptors that each traced process keeps, numbered from a base above its own. */
enum { KEPT_PROBE, KEPT_ARENA, KEPT_SOCKET, KEPT_CLIENT_OUTPUT, KEPT_DESCRIPTORS };

/* The last variable of the probe's environment: "base,ring,program's descriptor,file name". */
#define PROBE_VARIABLE "BENTO_PROBE="

enum {
    MAX_RINGS = 8192,
    RING_BYTES = 1 << 22,
    QUESTION_WORDS = 10,
    SHAPE_SLOTS = 1 << 14,
    SITE_WORDS = 1 << 24,
};

/* What bento says of all instructions that differ only in their registers and numbers. */
struct shape {
    uint32_t key; /* zero while the slot is free; written last */
    uint32_t traits, size;
    uint8_t displacement_scale;
};
/* As in bento/running/tracers/instructions.py. */
enum { IS_NON_TEMPORAL = 4, IS_LOCKED = 8, IS_REPEATED = 16, WRITES = 64, WRITES_SOME = 128 };
enum { READS = 1 << 15 };

/* The collector answers only when it has emptied the rings. */
enum need {
    NEED_NOTHING,
    NEED_ROOM,
    NEED_REGION,
    NEED_FRAME,
    NEED_SHAPE,
    NEED_CHANCE,  /* that a site leads to a hold */
    NEED_RELEASE, /* from a hold: the answer comes when the other threads have had their turn */
};
/* A site's chance is out of 2^32, or one of these. */
enum { CHANCE_UNKNOWN, CHANCE_NONE };
enum ring_state { RING_FREE, RING_OPEN, RING_CLOSED };

/* Belongs to one thread, and stays with it through an exec. */
struct ring {
    _Alignas(LINE_BYTES) uint64_t head;

    /* The lines that the thread is loading, until that is recorded; see probe/loads.c. */
    _Alignas(LINE_BYTES) uint64_t loading;

    _Alignas(LINE_BYTES) uint64_t tail;
    uint32_t state, need;
    int32_t pid, tid;
    bool has_begun;
    bool is_replacing; /* an exec under the probe is under way, which changes `tid` to `pid` */
    bool is_escaping;  /* an exec that cannot be followed is under way; the text names the file */
};

struct ring_memory {
    /* A question, and then its answer. */
    _Alignas(PAGE_BYTES) uint64_t words[QUESTION_WORDS];
    char text[MAX_PATH];
    /* A record is never split: the last one of a round runs on past RING_BYTES. */
    _Alignas(LINE_BYTES) uint8_t records[RING_BYTES + LARGEST_RECORD];
};

struct arena {
    int32_t collector;
    bool records_files, records_stores, records_order, records_loads, all_is_pm;
    struct surroundings surroundings;
    uint32_t rings_used, rings_open;
    uint32_t is_refused;
    char refusal[MAX_PATH];

    bool may_hold;
    uint32_t seed, pacing, threads_begun;
    uint32_t threads_held, writers_held; /* the others of these are paced threads that wait */
    uint32_t stride; /* while one is held, the others meet the collector after so many bytes */

    _Alignas(LINE_BYTES) uint32_t doorbell;
    /* One more than the ring whose thread is between a change and its record, or zero. */
    _Alignas(LINE_BYTES) uint32_t store_lock;
    uint64_t storing, stores_made; /* with loads: the holder's lines, and a count of all stores */
    _Alignas(LINE_BYTES) uint32_t site_words;
    struct shape shapes[SHAPE_SLOTS];
    struct ring rings[MAX_RINGS];
    /* A site is a place in here: a count, then that many of bento's frame numbers. The word
     * before it has its chance of a hold. */
    _Alignas(PAGE_BYTES) uint32_t sites[SITE_WORDS];
};

/* What the probe maps in a process, with a few dozen threads. */
#define PROBE_ADDRESS_SPACE (1600ull << 20)

/* The limit on the address space that leaves the program as much as `limit`. */
static inline uint64_t with_probe(uint64_t limit) {
    return limit + PROBE_ADDRESS_SPACE < limit ? UINT64_MAX : limit + PROBE_ADDRESS_SPACE;
}

static inline uint64_t ring_memory_offset(uint32_t ring) {
    return sizeof(struct arena) + ring * sizeof(struct ring_memory);
}

/* The slot that holds the key, or else the free one where it belongs. */
static inline struct shape *shape_slot(struct arena *arena, uint32_t key) {
    for (uint32_t slot = fold(key, GOLDEN_RATIO);; slot++) {
        struct shape *shape = &arena->shapes[slot % SHAPE_SLOTS];
        uint32_t held = __atomic_load_n(&shape->key, __ATOMIC_ACQUIRE);
        if (!held || held == key)
            return shape;
    }
}

#endif
