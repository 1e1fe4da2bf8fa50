/* Starts the instrumented command, and empties its threads' rings into the trace. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>

#include "arena.h"
#include "kernel.h"
#include "recorder.h"
#include "table.h"

enum { POLL_MILLISECONDS = 1, POLLS_BETWEEN_SWEEPS = 50 };

static struct arena *arena;
static struct thread *owners[MAX_RINGS];

/* Rings with the same thread id belong to one thread and its signal handlers. */
static struct thread *owner_of(const struct ring *ring) {
    static struct table threads, spaces;
    struct thread **owner = &owners[ring - arena->rings];
    if (!*owner) {
        *owner = table_obtain(&threads, ring->tid, sizeof **owner);
        (*owner)->pid = ring->pid;
        (*owner)->tid = ring->tid;
        (*owner)->space = table_obtain(&spaces, ring->pid, sizeof(struct space));
    }
    return *owner;
}

static const struct record *oldest(const struct ring *ring, uint64_t tail) {
    return &arena->records[ring - arena->rings][tail % RING_RECORDS];
}

/* Takes the ring's records up to `head`, as far as they are no later than `limit`. */
static void take(struct ring *ring, uint64_t head, uint64_t limit) {
    struct thread *thread = owner_of(ring);
    uint64_t tail = ring->tail;
    for (const struct record *next; tail != head && (next = oldest(ring, tail))->time <= limit;
         tail++) {
        if (next->kind == PROBE_NON_TEMPORAL)
            thread->non_temporal = true;
        else if (next->kind <= EVENT_CLWB)
            record_flush(thread, next->kind, next->site, next->address, next->hash);
        else
            record_fence(thread, next->kind, next->site);
    }
    __atomic_store_n(&ring->tail, tail, __ATOMIC_RELEASE);
}

/* Merges the rings by time. Records from after `now` wait, since earlier ones may yet appear. */
static void drain(uint64_t now) {
    static struct cursor {
        struct ring *ring;
        uint64_t head;
    } cursors[MAX_RINGS];
    size_t count = 0;
    for (uint32_t i = 0; i < arena->rings_used; i++) {
        struct ring *ring = &arena->rings[i];
        cursors[count] = (struct cursor){ring, __atomic_load_n(&ring->head, __ATOMIC_ACQUIRE)};
        count += cursors[count].head != ring->tail;
    }
    while (count) {
        size_t first = 0;
        uint64_t earliest = UINT64_MAX, limit = now;
        for (size_t i = 0; i < count; i++) {
            uint64_t time = oldest(cursors[i].ring, cursors[i].ring->tail)->time;
            uint64_t later = time < earliest ? earliest : time;
            limit = later < limit ? later : limit;
            if (time < earliest)
                earliest = time, first = i;
        }
        if (earliest > now)
            return;
        take(cursors[first].ring, cursors[first].head, limit);
        if (cursors[first].ring->tail == cursors[first].head)
            cursors[first] = cursors[--count];
    }
}

static void report_call(enum request request, const struct ring *ring) {
    struct {
        uint64_t pid, number;
        char text[sizeof ring->text];
    } call = {.pid = ring->pid, .number = ring->question[0]};
    memcpy(call.text, ring->text, sizeof call.text);
    ask(request, &call, sizeof call);
}

/* Returns whether the address space has to be read again after the call. */
static bool expect_syscall(const struct ring *ring, struct thread *thread) {
    uint64_t number = ring->question[0], start = ring->question[1];
    if (number != __NR_mmap && number != __NR_mprotect && number != __NR_munmap &&
        number != __NR_mremap) {
        refresh_space(thread);
        report_call(ASK_BEFORE_SYSCALL, ring);
        return false;
    }
    for (size_t i = 0; i < thread->space->count; i++) {
        const struct range *range = &thread->space->ranges[i];
        if (range->shared && range->start < start + ring->question[2] && start < range->end)
            return true;
    }
    return (number == __NR_mmap || number == __NR_mprotect) && ring->question[3] & PROT_EXEC;
}

static void answer(struct ring *ring, enum need need) {
    struct thread *thread = owner_of(ring);
    /* With clocks that differ between cores, the ring may not be empty yet. */
    take(ring, ring->head, UINT64_MAX);
    if (need == NEED_REFRESH)
        refresh_space(thread);
    else if (need == NEED_PATH)
        ring->answer = obtain_path(arena->paths, thread, ring->question[0], ring->question[1]);
    else if (need == NEED_SYSCALL)
        ring->answer = expect_syscall(ring, thread);
    else if (need == NEED_DLOPEN)
        report_call(ASK_DLOPEN, ring);
    ring->layout = thread->space->layout;
    __atomic_store_n(&ring->need, NEED_NOTHING, __ATOMIC_RELEASE);
    wake(&ring->need);
}

static void serve_rings(void) {
    static uint32_t needs[MAX_RINGS];
    uint32_t used = arena->rings_used;
    for (uint32_t i = 0; i < used; i++)
        needs[i] = __atomic_load_n(&arena->rings[i].need, __ATOMIC_ACQUIRE);
    uint32_t core;
    uint64_t now = __builtin_ia32_rdtscp(&core);
    __builtin_ia32_lfence();
    drain(now);
    for (uint32_t i = 0; i < used; i++)
        if (needs[i])
            answer(&arena->rings[i], needs[i]);
}

static void free_unused_rings(void) {
    for (uint32_t i = 0; i < arena->rings_used; i++) {
        struct ring *ring = &arena->rings[i];
        if (!owners[i] || kill(ring->tid, 0) == 0 || errno != ESRCH || ring->head != ring->tail)
            continue;
        owners[i] = NULL;
        ring->pid = ring->need = 0;
        ring->busy = ring->remapping = false;
        __atomic_store_n(&ring->tid, 0, __ATOMIC_RELEASE);
    }
}

int main(int argc, char **argv) {
    arena = shmat(supervisor_start(argc, argv).words[0], NULL, 0);
    if (arena == (void *)-1)
        fail(FAILED_SYSTEM, errno);
    arena->collector = getpid();
    arena->magic = ARENA_MAGIC;
    pid_t command = launch_command(NULL);

    int final_status = SIGKILL, status;
    for (unsigned polls = 1; !stop_requested; polls++) {
        uint32_t doorbell = __atomic_load_n(&arena->doorbell, __ATOMIC_ACQUIRE);
        serve_rings();
        if (polls % POLLS_BETWEEN_SWEEPS == 0)
            free_unused_rings();
        pid_t ended = waitpid(-1, &status, __WALL | WNOHANG);
        if (ended < 0)
            break;
        if (ended == command)
            final_status = status;
        if (!ended)
            wait_on(&arena->doorbell, doorbell, POLL_MILLISECONDS);
    }
    kill_descendants();
    drain(UINT64_MAX);
    if (arena->threads_lost)
        record_loss(LOST_THREAD);
    finish_trace(final_status);
    return 0;
}
