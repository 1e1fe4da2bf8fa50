/* What a system call does to memory, streams and files, found from the table. The probe runs this
 * inside the calling thread, and the observer runs it from outside, so it needs no library. */
#ifndef BENTO_WATCHED_H
#define BENTO_WATCHED_H

#include <sched.h>
#include <sys/stat.h>

#include "kernel.h"
#include "records.h"
#include "syscall_table.h"
#include "text.h"

#pragma GCC visibility push(hidden)

enum { NAMED_FILES = 8 };

/* One for each thread. */
struct watched {
    int32_t tid; /* zero if the caller is the thread that runs this */
    struct call call;
    uint32_t site;
    bool has_succeeded;
    struct stat before; /* of the call's file; all zero if there was none */
    uint64_t started, client_output;
    /* Files whose paths the recorder has, while `named_version` is that of the surroundings. */
    struct identity named[NAMED_FILES];
    uint32_t named_version, next_named;
};

/* Each engine gives these. */
extern struct surroundings *surroundings;
bool read_caller(struct watched *watched, void *to, uint64_t from, size_t size);
uint64_t descriptor_position(struct watched *watched, int descriptor);
int descriptor_flags(struct watched *watched, int descriptor);
/* While others are held, none changes a file or PM. That ends with the call, at the latest. */
void hold_others(struct watched *watched, bool holds);
/* Room for `size` bytes after the record. With `waits`, the recorder has it on return. */
struct record *begin_record(struct watched *watched, struct record head, size_t size);
void end_record(struct watched *watched, struct record *record, bool waits);
/* The region that holds `address`; false if there is none. */
struct mapped {
    uint64_t end, offset; /* `offset` is that of `address` in the file */
    uint32_t mapping;
    bool is_shared, is_pm, is_file;
};
bool find_mapped(struct watched *watched, uint64_t address, struct mapped *mapped);
enum output {
    MAY_CHANGE_SOME, /* which bytes is to be found by comparison */
    MAY_FILL,        /* and if so, a HAS_FILLED follows */
    HAS_FILLED,
};
void note_output(struct watched *watched, enum output output, uint64_t start, uint64_t size);

/* outputs.c: these call note_output for what the kernel writes, before the call and after it. */
void expect_outputs(struct watched *watched);
void confirm_outputs(struct watched *watched, long result);

/* files.c */
void before_file_call(struct watched *watched);
/* For a call that has succeeded. */
void after_file_call(struct watched *watched, long result);
bool found_no_space(struct watched *watched, long result);

/* names.c */
struct file_place {
    struct stat status;
    char path[2 * MAX_PATH];
};
/* `tid` is zero for a descriptor of this thread's. */
void descriptor_link(char to[64], int32_t tid, int descriptor);
size_t descriptor_path(char to[MAX_PATH], int32_t tid, int descriptor);
bool stat_descriptor(const struct watched *watched, int descriptor, struct stat *status);
/* Fills in the path for the status that is there: empty, if the descriptor's name is gone. */
void name_descriptor(const struct watched *watched, int descriptor, struct file_place *place);
bool read_path(struct watched *watched, char to[MAX_PATH], uint64_t from);
bool stat_path(struct watched *watched, int flags, struct stat *status);
/* Records that the call has succeeded in something for which there is no event. */
void log_undescribed(struct watched *watched, const struct file_place *place);
void log_plain(struct watched *watched, struct record head);
/* `size` bytes follow the path, for the caller to fill in before `end_record`. With no
 * path, the file keeps its last. */
struct record *begin_note(struct watched *watched, struct record head, const struct stat *status,
                          const char *path, size_t size);
void log_note(struct watched *watched, struct record head, const struct file_place *place,
              const char *second_path);
void log_name_change(struct watched *watched);

static inline uint64_t clone_flags(struct watched *watched) {
    const struct call *call = &watched->call;
    uint64_t flags = (uint32_t)argument(call, ROLE_FLAGS);
    if (call->number == SYS_clone3)
        read_caller(watched, &flags, call->arguments[0], sizeof flags);
    return call->number == SYS_vfork ? CLONE_VM | CLONE_VFORK : flags;
}

/* False if the call is to answer ENOSYS. */
static inline bool log_entry(struct watched *watched) {
    const struct call *call = &watched->call;
    struct record head = {
        .kind = EVENT_SYSCALL, .offset = call->number, .size = call->arguments[0]};
    log_plain(watched, head);
    head.kind = RECORD_WITHHELD;
    if (is_withheld(call->number))
        log_plain(watched, head);
    return !is_withheld(call->number);
}

static inline bool may_change_files(const struct call *call) {
    return effect_of(call) >= EFFECT_OPEN && effect_of(call) <= EFFECT_WRITEBACK;
}

static inline struct identity identity_in(const struct stat *status) {
    return (struct identity){status->st_dev, status->st_ino};
}

static inline struct file_note *note_in(struct record *record) { return (void *)(record + 1); }

static inline char *after_path(struct file_note *note) {
    return note->text + strlen(note->text) + 1;
}

static inline uint64_t least(uint64_t one, uint64_t other) { return one < other ? one : other; }

#pragma GCC visibility pop

#endif
