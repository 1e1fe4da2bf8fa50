/* Decides how long a thread that is about to persist a store waits for the others. */
#ifndef BENTO_HOLDS_H
#define BENTO_HOLDS_H

#include "arena.h"
#include "kernel.h"
#include "recorder.h"

/* A place is a site as the probe numbers it. */
void start_holds(struct arena *arena);
void plan_holds(uint32_t place, uint32_t site, bool is_store);
/* May be called again while the hold lasts. A paced thread's pause has no place. */
void begin_hold(struct ring *ring, struct thread *thread, uint32_t place, uint32_t site);
/* Releases the threads whose holds are over. Every hold ends. */
void end_holds(void);
void forget_hold(struct ring *ring);
void note_progress(const struct ring *ring, const struct record *record);
/* A thread had to wait for bento, so it was not idle. */
void note_activity(void);

static inline void let_go(struct ring *ring) {
    __atomic_store_n(&ring->need, NEED_NOTHING, __ATOMIC_RELEASE);
    wake(&ring->need);
}

#endif
