/* The persistency barrier: the one way in which the primitives wait for durability. */
#pragma once

#include "pool.h"
#include "stream.h"

/* How the range was written, which decides what is left to flush. */
enum written { STORED, STREAMED, FLUSHED };

/* This thread's writes to the range are durable before any store that it makes afterwards. */
ALWAYS_INLINE pmr_status barrier(pmr_pool *pool, enum written how, const void *address,
                                 size_t length) {
    if (!pool->is_pm) {
        fence();
        return pmri_pool_sync(pool, address, length);
    }
    if (how == STORED)
        flush_lines(address, length);
    else if (how == STREAMED)
        flush_streamed(address, length);
    fence();
    return PMR_OK;
}
