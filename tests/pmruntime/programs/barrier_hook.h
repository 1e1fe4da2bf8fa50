/* Included ahead of each library source, to count barriers and to break them. */
#pragma once

#include "barrier.h"

enum barrier_fault { BARRIER_SOUND, BARRIER_DROPPED, BARRIER_DIES };
enum barrier_fault barrier_fault_at(const char *function, int line);

ALWAYS_INLINE pmr_status hooked_barrier(enum barrier_fault fault, pmr_pool *pool, enum written how,
                                        const void *address, size_t length) {
    if (fault == BARRIER_SOUND)
        return barrier(pool, how, address, length);
    if (fault == BARRIER_DIES)
        return pool->refusal = PMR_ERR_IO;
    /* Only the fence goes, which is the hardest loss to notice. */
    if (how == STORED || (how == STREAMED && !pmri_cpu.stream))
        flush_lines(address, length);
    return PMR_OK;
}

#define barrier(...) hooked_barrier(barrier_fault_at(__func__, __LINE__), __VA_ARGS__)
