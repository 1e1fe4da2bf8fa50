/*
 * A region of DRAM that a file backs, of which at most a window's worth is unsaved.
 *
 * The region is cut into units. A unit is writable only while the window has room reserved for it,
 * so whatever a power failure leaves to be written fits the window. Functions that can fail return
 * an errno value, or 0.
 */
#ifndef PMRUNTIME_WINDOW_REGION_H
#define PMRUNTIME_WINDOW_REGION_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>
#include <sys/types.h>

enum unit_state {
    UNIT_SAVED,  /* read-only, and the same as the file */
    UNIT_OPEN,   /* may be written */
    UNIT_SEALED, /* unsaved, and the program is done with it */
    UNIT_SAVING, /* read-only, and in the batch being written */
};

struct unit {
    TAILQ_ENTRY(unit) link;
    uint64_t saved_at; /* `units_opened` when it was last saved; 0 if it never was */
    uint8_t state;
    uint8_t heat; /* grows each time that it is written again soon after being saved */
    uint8_t laps; /* how many more times the saver passes it over */
};

struct unit_queue {
    TAILQ_HEAD(, unit) units;
    size_t length;
};

/* The word in the file that says whether the region's bytes there are from a single moment. */
enum mark { MARK_WHOLE, MARK_MIXED, MARK_UNKNOWN };

/* Where a run of sequential writes is expected to fault next, and how much it then gets. */
struct stream {
    size_t next, length;
};

enum { STREAMS = 8 };

struct region_settings {
    int file;
    off_t offset, mark_offset;
    size_t bytes, window_bytes;
    bool tracked; /* otherwise the region is one unit that is always unsaved */
    bool obeys_seals;
    enum mark mark;
    void (*on_error)(int error, void *context);
    void *context;
};

struct region {
    struct region_settings settings;
    char *base;
    size_t mapped_bytes, unit_bytes, unit_count;
    size_t capacity, batch_capacity; /* in units */
    pthread_t saver;

    /* Held across a save, and taken before `lock`. It guards `batch` and `settings.mark`. */
    pthread_mutex_t save_lock;
    size_t *batch;

    /* Guards the rest. Its holder never writes to the region, so the fault handler may take it. */
    pthread_mutex_t lock;
    pthread_cond_t work_arrived, writers_may_go;
    struct unit *units;
    struct unit_queue open, sealed;
    size_t reserved; /* a unit that is written during its own save counts twice */
    size_t sealed_from, sealed_to;
    struct stream streams[STREAMS];
    size_t waiting_writers, pauses;
    bool power_failed, closing;
    int error;
    uint64_t units_opened, faults, waits, peak_reserved, bytes_saved;
};

/* region.c */
int pmr_region_open(const struct region_settings *settings, struct region **opened);
/* Discards what is unsaved. */
void pmr_region_close(struct region *region);
/* Saves one moment's state, with the writers paused meanwhile. */
int pmr_region_save(struct region *region);
void pmr_region_set_power_failed(struct region *region, bool failed);

/* tracking.c. All but the first two need `lock`. */
void pmr_region_admit_write(struct region *region, size_t offset);
void pmr_region_seal(struct region *region, size_t from, size_t to);
void pmr_region_set_state(struct region *region, struct unit *unit, enum unit_state state);
void pmr_region_protect(struct region *region, size_t first, size_t count, bool writable);
void pmr_region_open_units(struct region *region, size_t first, size_t count);
bool pmr_region_is_crowded(const struct region *region);

/* saver.c */
void *pmr_region_run_saver(void *region);
/* The writers must be stopped. */
int pmr_region_save_all(struct region *region);

/* signals.c */
int pmr_region_register(struct region *region);
void pmr_region_unregister(struct region *region);
/* The thread takes none of the program's signals. */
int pmr_start_quiet_thread(pthread_t *thread, void *(*run)(void *), void *argument);

#endif
