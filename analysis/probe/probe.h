/* The probe runs a program from translated copies of its code, which call the recorder.
 *
 * The kernel starts the probe in place of the program. The probe loads the program, and from then
 * on sees each instruction before it first runs, and each system call. The program's code, stack
 * and pools stay as they would be without it: return addresses and signal contexts hold the
 * original addresses, and nothing is write-protected.
 *
 * The probe uses no library and no vector register. It takes gs for itself. */
#ifndef BENTO_PROBE_H
#define BENTO_PROBE_H

#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include "arena.h"
#include "exec.h"
#include "offsets.h"
#include "watched.h"

#pragma GCC visibility push(hidden)

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, NO_REGISTER = 16 };
enum { SIGNALS = 65, CACHED_REGIONS = 4, MAX_SPANS = 4096 + 16, KEPT_BYTES = 1 << 18 };
enum { SIGNAL_STACK_BYTES = 1 << 17, LARGEST_STACK = 1 << 30 };

#define NO_ADDRESS_SPACE                                                                           \
    "the probe needs 1.6 GB of address space beside the program's: raise ulimit -v"

/* A file as it was mapped once, in one or more regions. */
struct file {
    struct identity identity;
    uint64_t base; /* where its first byte lies */
    bool has_path;
    char path[];
};

struct region {
    uint64_t start, end;
    const struct file *file; /* NULL for plain anonymous memory */
    uint64_t origin;         /* where the file's first byte would lie */
    uint32_t mapping;        /* in the trace; zero until bento has been asked */
    uint8_t protection;
    bool is_shared, is_pm, is_translated;
};

struct action {
    uint64_t handler, flags, restorer, mask;
};

/* An instruction that calls the recorder. */
struct point {
    uint64_t pc;
    struct shape shape;
    uint8_t kind;  /* of a flush or a fence */
    uint8_t form;  /* an enum form */
    uint8_t reads; /* of enum source, if loads are recorded */
    bool is_in_fs;
    uint8_t scatter_count, scatter_index_size, scatter_scale;
    uint32_t generation; /* in which `root` was found */
    struct node *root;
};
enum form { FORM_PLAIN, FORM_BIT_OFFSET, FORM_SCATTER };
enum source { AT_OPERAND = 1, AT_RSI = 2, AT_RDI = 4 };
enum { RECENT_LOADS = 16, MARKED_LINES = 64 };

/* One thread. */
struct context {
    uint64_t registers[16]; /* the program's, while the probe has borrowed them */
    uint64_t flags;         /* as lahf and seto leave them in ax */
    uint64_t resume, stack;
    struct context *self;
    volatile int32_t pending; /* a signal that waits for the next whole instruction */
    uint32_t rare_flags;      /* direction and alignment check, which the probe runs without */

    uint64_t address; /* that the instruction flushes or stores to */
    uint64_t fs_base;
    bool non_temporal, unfenced;
    bool is_watching; /* for stores to other memory than PM */
    uint32_t stores_to_watch, unfenced_stores;
    bool holds_store_lock;
    uint32_t exit; /* through which translated code left */

    struct ring *ring;
    struct ring_memory *memory;
    uint64_t room; /* how far the ring's head may go without a look at its tail */
    uint32_t regions_version, next_cached;
    struct region cached[CACHED_REGIONS];
    uint64_t stack_start, stack_end; /* of the region that the program's stack was last in */
    uint64_t stack_top;              /* of the one that the thread started on */

    struct point *storing; /* between before_store and after_store, if it may concern the trace */
    uint32_t store_site;
    uint64_t store_start, store_end, last_kept_page;
    bool may_store_to_pm, is_store_visible;
    size_t span_count;
    _Alignas(LINE_BYTES) uint64_t operand[8]; /* a bit offset, or a vector of indexes */
    struct watched watched;
    struct point *calling;

    struct point *loading; /* between the calls around a load that may be from PM */
    uint32_t load_site;
    uint64_t rsi_before, rdi_before;
    /* An epoch lasts while the thread does nothing but repeat its recent loads. */
    struct recent_load {
        uint64_t key, epoch;
    } recent_loads[RECENT_LOADS];
    uint64_t load_epoch, stores_seen, head_after_load;
    uint32_t repetitions;

    /* The thread is to be held before it persists these lines, for the stores at these sites. */
    struct marked_line {
        uint64_t line;
        uint32_t site;
    } marked[MARKED_LINES];
    uint32_t due_at_fence; /* a site, or zero */
    uint64_t random;
    bool is_paced;
    uint64_t next_pause, pace; /* in the ring's bytes */

    siginfo_t signal;
    uint64_t signal_mask; /* the program's, while a signal is pending or the probe blocks all */
    stack_t alternate_stack;
    struct action *actions, own_actions[SIGNALS];

    uint64_t clone_flags, pc_after_clone, parent_sp;
    uint32_t child_ring;
    int32_t parent_pid;
    uint32_t is_free;
    struct context *next;

    /* PM that an instruction or a system call may change, and what it held before. Most of this is
     * never touched. */
    struct span {
        uint64_t start, size, kept_at;
    } spans[MAX_SPANS];
    uint8_t kept[KEPT_BYTES];
};

_Static_assert(offsetof(struct context, flags) == AT_STATUS_FLAGS &&
                   offsetof(struct context, resume) == AT_RESUME &&
                   offsetof(struct context, stack) == AT_STACK &&
                   offsetof(struct context, self) == AT_SELF &&
                   offsetof(struct context, pending) == AT_PENDING &&
                   offsetof(struct context, rare_flags) == AT_RARE_FLAGS,
               "offsets.h is out of date");

/* entry.S */
void enter_for_exit(void), enter_for_lookup(void), enter_for_signal(void);
void call_on_flush(void), call_on_fence(void), call_before_store(void), call_after_store(void);
void call_before_load(void), call_after_load(void);
_Noreturn void resume_program(void);
_Noreturn void resume_on_own_stack(void);
/* Gives INTERRUPTED, without the call having had an effect, if a signal is pending. */
long call_for_program(const struct call *call);
long clone_for_program(const struct call *call, struct context *child);
_Noreturn void exit_thread(long status, uint32_t *is_free);
_Noreturn void restore_context(const void *context);
void return_from_signal(void);
extern const char crossing_start[], crossing_jump[], crossing_end[];
extern const char call_check[], call_instruction[], call_interrupted[];

/* support.c */
struct table {
    struct slot {
        uint64_t key;
        void *value;
    } * slots;
    size_t capacity, count;
};
/* One lock guards the heap, the regions, the translations and the call paths. */
void lock_probe(void), unlock_probe(void);
void back_off(unsigned attempts);
void *reserve(size_t size, int protection, int flags);
void *allocate(size_t size); /* zeroed, and never freed */
void *table_get(const struct table *table, uint64_t key);
void **table_place(struct table *table, uint64_t key);
void table_clear(struct table *table);
bool is_readable(uint64_t address);
/* These fail where the kernel would give EFAULT. */
bool copy_in(void *to, uint64_t from, size_t size);
bool copy_out(uint64_t to, const void *from, size_t size);

/* log.c */
extern struct arena *arena;
extern int kept_base;
void ring_doorbell(void);
void request(struct context *context, enum need need);
void make_room(struct context *context, size_t size);
void send_descriptor(struct context *context, int descriptor);
void log_event(struct context *context, struct record record);
void log_loss(struct context *context, enum loss loss);
void lock_stores(struct context *context), unlock_stores(struct context *context);
/* Ends the whole run, since the program would not behave as it does alone. */
_Noreturn void refuse(const char *cause);

/* Space for a record with `size` bytes after it, which the collector sees at `publish`. */
static inline struct record *new_record(struct context *context, struct record head, size_t size) {
    head.words = (sizeof head + size + 7) / 8;
    if (context->ring->head + head.words * 8 > context->room)
        make_room(context, head.words * 8);
    struct record *record = (void *)&context->memory->records[context->ring->head % RING_BYTES];
    __asm__("prefetchw 512(%0)" : : "r"(record));
    *record = head;
    return record;
}

static inline void publish(struct context *context, struct record *record) {
    uint32_t core;
    /* rdtscp waits for the load that saw another thread's store, so causes come first. */
    if (arena->rings_open > 1)
        record->time = arena->records_files ? __builtin_ia32_rdtscp(&core) : __builtin_ia32_rdtsc();
    struct ring *ring = context->ring;
    __atomic_store_n(&ring->head, ring->head + record->words * 8, __ATOMIC_RELEASE);
}

/* regions.c */
enum { GRANULE_SHIFT = 16, GRANULES = 1 << 24 };
extern uint8_t *pm_granules; /* not zero where PM may be near; addresses wrap around */
extern uint32_t regions_version;
extern bool has_pm;
void start_regions(void);
/* These need the probe's lock. */
struct region *region_at(uint64_t address);
void add_region(struct region region);
const struct file *name_memory(const char *name);
long map_memory(struct context *context, struct call call);
void forget_private_mappings(void);
/* These take it. */
bool is_new_page(uint64_t key);
long change_memory(struct context *context, const struct call *call);
const struct region *look_up_region(struct context *context, uint64_t address, bool is_named);
/* The start of the first PM in [start, end), or `end`. */
uint64_t next_pm(struct context *context, uint64_t start, uint64_t end);

/* A copy, good until the next look. With `is_named`, it has its place in the trace. */
static inline const struct region *region_of(struct context *context, uint64_t address,
                                             bool is_named) {
    if (context->regions_version == __atomic_load_n(&regions_version, __ATOMIC_RELAXED))
        for (const struct region *r = context->cached; r < context->cached + CACHED_REGIONS; r++)
            if (address - r->start < r->end - r->start && (r->mapping || !is_named))
                return r;
    return look_up_region(context, address, is_named);
}

static inline uint64_t offset_in(const struct region *region, uint64_t address) {
    return region->is_shared ? address - region->origin : address;
}

/* cache.c */
void start_cache(void);
/* Once the program has its addresses, since these lie in the low 2 GiB. */
void start_low_tables(void);
/* Where to go on in order to run `pc`. Takes the probe's lock. */
uint64_t code_for(struct context *context, uint64_t pc);
void forget_translations(uint64_t start, uint64_t end);

/* paths.c */
uint32_t site_of(struct context *context, struct point *point);
void forget_paths(void);
void find_stack(struct context *context);

static inline bool is_on_stack(const struct context *context, uint64_t address) {
    return address - context->stack_start < context->stack_end - context->stack_start;
}

/* observe.c */
/* For a store that faulted. `rdi` tells how far a string store came. */
void abandon_store(struct context *context, uint64_t rdi);
/* Logs the parts of a range that are PM, as stores. Needs the store lock. */
bool log_stores(struct context *context, struct record head, uint64_t start, uint64_t end);
void keep_first_contents(struct context *context, uint64_t start, uint64_t end);
void keep_for_comparison(struct context *context, uint64_t start, uint64_t size);
/* Logs what has changed in all that was kept so. Needs the store lock. */
bool log_changes(struct context *context, struct record head);

/* Adds what the instruction's own address lacks: the base of fs, or a bit offset. */
void complete_address(struct context *context, const struct point *point);

/* loads.c */
/* For an instruction that also stores. True if it may read PM, and so needs the store lock. */
bool begin_load(struct context *context, struct point *point);
void finish_load(struct context *context), abandon_load(struct context *context);
/* Until the store lock is freed, no other thread loads from this PM. */
void exclude_loads(struct context *context, uint64_t start, uint64_t end);
/* What a system call is about to send or write from PM. */
void log_kernel_loads(struct context *context);

/* holding.c: none may be called with a lock. */
void begin_holding(struct context *context);
void pause_if_paced(struct context *context);
void mark_for_hold(struct context *context, uint32_t site, uint64_t address, bool is_streamed);
void hold_at_flush(struct context *context, uint32_t site, uint64_t address, bool needs_fence);
/* `site` is zero for a locked instruction. */
void hold_at_fence(struct context *context, uint32_t site);
void hold_at_sync(struct context *context);

/* messages.c */
void before_message_call(struct watched *watched);
void after_message_call(struct watched *watched, long result);

/* signals.c */
void use_own_signal_stack(const struct context *context);
void start_signals(struct context *context);
/* Keeps the program's mask in the context. False if a signal is pending. */
bool block_signals(struct context *context);
void unblock_signals(struct context *context);
long set_action(struct context *context, const struct call *call);
long set_alternate_stack(struct context *context, const struct call *call);
long leave_handler(struct context *context);

/* threads.c */
struct context *first_context(uint32_t ring);
long start_thread(struct context *context, const struct call *call, uint64_t next_pc);
long end_thread(struct context *context, const struct call *call);

/* syscalls.c */
extern char program_path[MAX_PATH];
/* Returns the address at which the program goes on. */
uint64_t run_system_call(struct context *context, struct point *point, uint64_t next_pc);

/* watching.c */
void log_abandoned_locks(struct context *context, uint32_t site);

#pragma GCC visibility pop

#endif
