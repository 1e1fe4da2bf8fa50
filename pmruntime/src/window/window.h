/*
 * The inside of a save-window pool: DRAM that a file backs, of which little is unsaved.
 *
 * The pool is cut into units. A unit is writable only while the window has room reserved for it,
 * so whatever a power failure leaves to be written fits the window.
 */
#pragma once

#include "../pool.h"
#include "core/core.h"

#include <pmruntime/window.h>
#include <sys/queue.h>

enum unit_state {
    UNIT_SAVED,  /* read-only, and the same as the file */
    UNIT_OPEN,   /* may be written */
    UNIT_SEALED, /* unsaved, and the program is done with it */
    UNIT_SAVING, /* read-only, and in the batch being written */
};

struct unit {
    TAILQ_ENTRY(unit) link;
    /* Both are readings of `units_opened`, the window's clock. */
    uint64_t saved_at;   /* 0 if it never was */
    uint64_t keep_until; /* the saver prefers other units until then */
    uint8_t state;
    uint8_t heat; /* grows each time that it is written again soon after being saved */
};

struct unit_queue {
    TAILQ_HEAD(, unit) units;
    size_t length;
};

/* What the file's header says: whether its data is from a single moment. */
enum mark { MARK_WHOLE, MARK_MIXED, MARK_UNKNOWN };

struct window {
    pmr_pool *pool;
    pmr_window_config config;
    char *base;
    size_t mapped_bytes, unit_bytes, unit_count;
    size_t capacity, batch_capacity; /* in units */
    pthread_t saver;
    struct event doorbell;

    /* Held across a save, and taken before `lock`. It guards `batch` and `mark`. */
    pthread_mutex_t save_lock;
    size_t *batch;
    enum mark mark;

    /* Guards the rest. Its holder never writes to the pool, so the fault handler may take it. */
    pthread_mutex_t lock;
    pthread_cond_t writers_may_go;
    struct unit *units;
    struct unit_queue open, sealed;
    size_t reserved; /* a unit that is written during its own save counts twice */
    size_t hot;      /* about how many open units the saver passes over */
    size_t sealed_from, sealed_to;
    struct stream streams[STREAMS];
    size_t waiting_writers, pauses;
    bool power_failed;
    atomic_bool closing;
    _Atomic pmr_status error; /* of the last save; read without the lock too */
    uint64_t units_opened, faults, waits, peak_reserved, bytes_saved;
};

/* A static pool is one unit, which is always unsaved. */
static inline bool is_static(const struct window *window) {
    return window->config.mode == PMR_WINDOW_STATIC;
}

static inline bool writers_are_stopped(const struct window *window) {
    return window->power_failed || window->pauses > 0;
}

/* With less room than this left, writers would fill it before a save makes more. */
static inline bool is_short_of_room(const struct window *window) {
    return window->capacity - window->reserved <= (window->capacity - window->hot) * 3 / 8;
}

/* window.c */
pmr_status pmri_window_start(pmr_pool *pool, const pmr_window_config *config, enum mark mark);
/* Discards what is unsaved. */
void pmri_window_end(struct window *window);
/* Saves one moment's state, with the writers paused meanwhile. */
pmr_status pmri_window_save(struct window *window);
void pmri_window_stop_writers(struct window *window);

/* tracking.c. All but the first two need `lock`. */
void pmri_window_admit_write(struct window *window, size_t offset);
void pmri_window_seal(struct window *window, size_t from, size_t to);
void pmri_window_set_state(struct window *window, struct unit *unit, enum unit_state state);
void pmri_window_protect(struct window *window, size_t first, size_t count, bool writable);
void pmri_window_open_units(struct window *window, size_t first, size_t count);
bool pmri_window_is_crowded(const struct window *window);

/* saver.c */
void *pmri_window_run_saver(void *window);
void pmri_window_report(const struct window *window, pmr_status status);
pmr_status pmri_window_prefill(struct window *window);
/* The writers must be stopped. */
pmr_status pmri_window_save_all(struct window *window);

/* signals.c */
/* Whether a SIGPWR has arrived and its thread has yet to stop the writers. */
bool pmri_notice_is_pending(void);
pmr_status pmri_window_register(struct window *window);
void pmri_window_unregister(struct window *window);
