#include "holds.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "table.h"

/* Times are in microseconds. */
enum { LEAST_PATIENCE = 500, SPINNING_TIME = 1000, PATIENCE_WITH_STARVED = 250000 };
enum { BLOCKED_SHARE = 8, LONGEST_SHARE = 4, DIRTY_SLOTS = 1 << 16 };
enum activity {
    NOBODY,
    BLOCKED, /* on a futex, and so most likely by the held thread */
    WAITING, /* it sleeps, spins, or waits for input */
    STARVED, /* it could run, and has not yet had a core */
};

/* Both as in bento/running/tracers/holds.py. */
struct plan {
    uint64_t chance, most, events, patience, rank;
};
static struct {
    uint64_t seed, pacing, stride, idle_time, time;
    struct plan pause;
} limits;

static struct watch {
    const struct plan *plan;  /* NULL if the thread is not held */
    uint64_t progress, time;  /* at the start of its hold */
    uint64_t weight;          /* within a rank, the lightest hold ends first */
    uint64_t fences;          /* that it has run */
    bool is_in_blocking_call; /* or has recorded nothing since one */
    struct watch *writer; /* whose line it has loaded, in the hold that began at `writers_time` */
    uint64_t writers_time;
    uint64_t cpu_time, cpu_time_date; /* what it had used when the run last fell quiet */
} watches[MAX_RINGS];

/* Roughly which lines are not durable. It only steers the holds; bento judges from the trace. */
static struct dirty_line {
    uint64_t line, until_fence;
    struct watch *writer;
} dirty_lines[DIRTY_SLOTS];

static struct arena *arena;
static uint64_t progress, quiet_since, idle_time, held_time, last_look;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000ull + time.tv_nsec / 1000;
}

static struct watch *watch_of(const struct ring *ring) { return &watches[ring - arena->rings]; }

static struct plan *plan_of(uint32_t place) {
    static struct table plans;
    return place ? table_obtain(&plans, place, sizeof(struct plan)) : &limits.pause;
}

void start_holds(struct arena *shared) {
    arena = shared;
    struct answer given = ask(ASK_HOLDS, NULL, 0);
    memcpy(&limits, given.words, given.count * sizeof *given.words);
    uint64_t stride = limits.stride * sizeof(struct record);
    arena->stride = stride < RING_BYTES / 8 ? stride : RING_BYTES / 8;
    arena->may_hold = given.count;
    arena->seed = limits.seed;
    arena->pacing = limits.pacing;
    srandom(limits.seed);
}

static void set_chance(uint32_t place, const struct plan *plan) {
    uint32_t chance = plan->most && plan->chance > CHANCE_NONE ? plan->chance : CHANCE_NONE;
    __atomic_store_n(&arena->sites[place - 1], chance, __ATOMIC_RELAXED);
}

void plan_holds(uint32_t place, uint32_t site, bool is_store) {
    if (arena->sites[place - 1] != CHANCE_UNKNOWN)
        return;
    struct plan *plan = plan_of(place);
    memcpy(plan, ask(ASK_HOLD_PLAN, WORDS(site, is_store)).words, sizeof *plan);
    set_chance(place, plan);
}

void note_progress(const struct ring *ring, const struct record *record) {
    struct watch *watch = watch_of(ring);
    uint8_t kind = record->kind;
    watch->is_in_blocking_call =
        kind == EVENT_SYSCALL && (record->offset == SYS_futex || record->offset == SYS_wait4);
    watch->fences += kind == EVENT_SFENCE || kind == EVENT_MFENCE || kind == EVENT_LOCKED;
    if (kind > EVENT_CLWB && kind != EVENT_STORE && kind != EVENT_LOAD)
        return;
    progress++;
    uint64_t line = record->offset / LINE_BYTES;
    struct dirty_line *dirty = &dirty_lines[line % DIRTY_SLOTS];
    if (kind == EVENT_STORE)
        *dirty = (struct dirty_line){line, UINT64_MAX, watch};
    else if (dirty->line != line || !dirty->writer || dirty->until_fence <= dirty->writer->fences)
        return;
    else if (kind != EVENT_LOAD)
        dirty->until_fence = dirty->writer->fences + (kind != EVENT_CLFLUSH);
    else if (dirty->writer->plan && dirty->writer != watch)
        watch->writer = dirty->writer, watch->writers_time = dirty->writer->time;
}

void note_activity(void) { quiet_since = now(); }

void forget_hold(struct ring *ring) {
    struct watch *watch = watch_of(ring);
    arena->threads_held -= watch->plan != NULL;
    arena->writers_held -= watch->plan && watch->plan != &limits.pause;
    watch->plan = NULL;
    watch->is_in_blocking_call = false;
}

static void release(struct watch *watch) {
    forget_hold(&arena->rings[watch - watches]);
    let_go(&arena->rings[watch - watches]);
    note_activity();
}

void begin_hold(struct ring *ring, struct thread *thread, uint32_t place, uint32_t site) {
    struct watch *watch = watch_of(ring);
    struct plan *plan = plan_of(place);
    if (watch->plan)
        return;
    if (!plan->most || !arena->may_hold)
        return let_go(ring);
    plan->most--;
    if (place) {
        arena->writers_held++;
        set_chance(place, plan);
        record(thread, (struct event){.kind = EVENT_HOLD, .site = site});
    }
    note_activity();
    if (!arena->threads_held++)
        last_look = quiet_since;
    watch->plan = plan, watch->progress = progress, watch->time = quiet_since;
    watch->weight = plan->patience * (random() % 256 + 64);
}

/* Where the kernel does not say, a thread is taken to have a tenth of a core. */
static uint64_t cpu_time_of(pid_t tid) {
    char path[64];
    unsigned long nanoseconds = now() * 100;
    snprintf(path, sizeof path, "/proc/%d/schedstat", tid);
    FILE *file = fopen(path, "re");
    if (file && fscanf(file, "%lu", &nanoseconds) != 1)
        nanoseconds = 0;
    if (file)
        fclose(file);
    return nanoseconds / 1000;
}

static enum activity activity_of(const struct ring *ring) {
    struct watch *watch = watch_of(ring);
    char state = ring->tid ? state_of(ring->tid) : 'D';
    if (state != 'R')
        return state == 'D'                 ? STARVED
               : state != 'S'               ? NOBODY
               : watch->is_in_blocking_call ? BLOCKED
                                            : WAITING;
    uint64_t used = cpu_time_of(ring->tid);
    if (watch->cpu_time_date != quiet_since)
        watch->cpu_time = used, watch->cpu_time_date = quiet_since;
    return used - watch->cpu_time < SPINNING_TIME ? STARVED : WAITING;
}

static bool has_waited_enough(const struct plan *plan, uint64_t quiet) {
    enum activity most = NOBODY, own;
    for (const struct ring *ring = arena->rings; ring < arena->rings + arena->rings_used; ring++)
        if (ring->state == RING_OPEN && !watch_of(ring)->plan && (own = activity_of(ring)) > most)
            most = own;
    uint64_t patience = idle_time > limits.idle_time ? 0 : plan->patience;
    if (most == STARVED)
        return quiet >= patience && quiet >= PATIENCE_WITH_STARVED;
    return most == NOBODY ||
           (quiet >= LEAST_PATIENCE && quiet >= patience / (most == BLOCKED ? BLOCKED_SHARE : 1));
}

/* A reader of a held thread's line comes first: what it is about to persist would show the race. */
static uint64_t rank_of(const struct watch *watch) {
    const struct watch *writer = watch->writer;
    bool has_read = writer && writer->plan && writer->time == watch->writers_time;
    return has_read ? 0 : watch->plan->rank + 1;
}

static bool ends_sooner(const struct watch *one, const struct watch *other) {
    return rank_of(one) != rank_of(other) ? rank_of(one) < rank_of(other)
                                          : one->weight < other->weight;
}

void end_holds(void) {
    static uint64_t last_progress;
    if (!arena->threads_held)
        return;
    uint64_t time = now();
    bool is_quiet = progress == last_progress;
    quiet_since = is_quiet ? quiet_since : time;
    held_time += time - last_look;
    last_look = time, last_progress = progress;
    arena->may_hold = held_time < limits.time;
    struct watch *first = NULL;
    for (struct watch *watch = watches; watch < watches + arena->rings_used; watch++) {
        if (!watch->plan)
            continue;
        if (!arena->may_hold || progress - watch->progress >= watch->plan->events ||
            time - watch->time >= limits.time / LONGEST_SHARE ||
            (watch->plan == &limits.pause && arena->writers_held))
            release(watch), is_quiet = false;
        else if (!first || ends_sooner(watch, first))
            first = watch;
    }
    /* One at a time, since the one that goes on may be the reader for whom the rest wait. */
    if (is_quiet && first && has_waited_enough(first->plan, time - quiet_since)) {
        idle_time += time - quiet_since;
        release(first);
    }
}
