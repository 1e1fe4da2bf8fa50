/* Turns what an engine saw, in raw addresses, into the trace's events. */
#ifndef BENTO_RECORDER_H
#define BENTO_RECORDER_H

#include "records.h"
#include "supervisor.h"

struct range {
    uint64_t start, end;
    uint64_t mapping, origin; /* an event's offset is its address minus the origin */
    uint64_t protection, pm, shared, is_file;
    uint64_t is_read; /* bento has read the first contents of this PM */
};

/* One address space, as it was last read. */
struct space {
    struct range *ranges;
    size_t count, recent;
    uint32_t layout; /* equal in spaces that have the same code at the same addresses */
    bool gone;
};

struct thread {
    pid_t pid, tid;
    struct space *space;
    uint32_t number; /* its index in the trace plus one, or zero before it has been announced */
    bool non_temporal;
};

struct event {
    uint8_t kind, flags;
    uint32_t site, mapping, size;
    uint64_t offset;
};

void refresh_space(struct thread *thread);
/* NULL if nothing is mapped there, even after another look. */
const struct range *range_at(struct thread *thread, uint64_t address);

/* The slot of the path, which is added if need be; PATH_SLOTS if there is no room. */
uint32_t obtain_path(struct path *paths, struct thread *thread, uint32_t parent, uint64_t pc);

extern uint32_t announced_threads;
uint32_t announce_thread(struct thread *thread);
void record(struct thread *thread, struct event event);
/* Fills in the event's mapping and offset. `data` is for a STORE, of at most MAX_STORE bytes. */
void record_at(struct thread *thread, struct event event, uint64_t address, const void *data);
void record_flush(struct thread *thread, uint8_t kind, uint32_t site, uint64_t address,
                  uint64_t hash);
/* For events whose mapping and offset are known. */
void record_with_data(struct thread *thread, struct event event, const void *data);
void record_hashed_flush(struct thread *thread, struct event event, uint64_t hash);
/* The bytes of the SEND or FILE_WRITE that is recorded next. */
void record_payload(const void *bytes, size_t size);
void record_fence(struct thread *thread, uint8_t kind, uint32_t site);
void record_loss(enum loss loss);
void send_events(void);
void finish_trace(int wait_status);

/* notes.c */
/* Whoever learns of a new pool adds one. */
extern uint32_t pools_version;
/* Before the command is launched. */
void start_notes(struct surroundings *surroundings);
void take_record(struct thread *thread, const struct record *next, uint32_t site);

#endif
