/* Starts the command under the probe, and empties its threads' rings into the trace. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "arena.h"
#include "exec.h"
#include "holds.h"
#include "kernel.h"
#include "recorder.h"

enum { POLL_MILLISECONDS = 2, POLLS_BETWEEN_SWEEPS = 10, USUAL_DESCRIPTORS = 1024 };

static struct arena *arena;
static struct thread *owners[MAX_RINGS];
static int kept[KEPT_DESCRIPTORS];
/* Each byte on the socket `marks` asks for a mark, and is sent back after it. */
static volatile sig_atomic_t may_want_mark;

static void *map_arena(uint64_t offset, size_t size) {
    void *part = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, kept[KEPT_ARENA], offset);
    if (part == MAP_FAILED)
        fail(FAILED_SYSTEM, errno);
    return part;
}

static struct ring_memory *memory_of(const struct ring *ring) {
    static struct ring_memory *mapped[MAX_RINGS];
    size_t index = ring - arena->rings;
    if (!mapped[index])
        mapped[index] = map_arena(ring_memory_offset(index), sizeof **mapped);
    return mapped[index];
}

static struct thread *owner_of(const struct ring *ring) {
    struct thread **owner = &owners[ring - arena->rings];
    if (!*owner)
        *owner = allocate(sizeof **owner);
    if (!(*owner)->number)
        (*owner)->pid = ring->pid, (*owner)->tid = ring->tid;
    return *owner;
}

/* The trace's number for a call path. */
static uint32_t site_number(uint32_t place) {
    static uint32_t *numbers;
    numbers = numbers ? numbers : allocate(SITE_WORDS * sizeof *numbers);
    if (place && !numbers[place])
        numbers[place] =
            ask(ASK_SITE, &arena->sites[place + 1], arena->sites[place] * sizeof(uint32_t))
                .words[0];
    return numbers[place];
}

static const struct record *oldest(const struct ring *ring) {
    return (const void *)&memory_of(ring)->records[ring->tail % RING_BYTES];
}

/* Takes the ring's records up to `head`, as far as they are no later than `limit`. */
static void take(struct ring *ring, uint64_t head, uint64_t limit) {
    struct thread *thread = owner_of(ring);
    const uint8_t *records = memory_of(ring)->records;
    uint64_t tail = ring->tail;
    for (const struct record *next;
         tail != head && (next = (const void *)&records[tail % RING_BYTES])->time <= limit;
         tail += next->words * 8) {
        take_record(thread, next, site_number(next->site));
        if (arena->may_hold)
            note_progress(ring, next);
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
            uint64_t time = oldest(cursors[i].ring)->time;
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

static struct answer pass_on_question(enum request request, const struct ring *ring) {
    struct ring_memory *memory = memory_of(ring);
    memory->words[QUESTION_WORDS - 2] = ring->pid;
    memory->words[QUESTION_WORDS - 1] = ring - arena->rings;
    size_t size = request == ASK_SHAPE ? 32 : strnlen(memory->text, sizeof memory->text);
    return ask(request, memory->words, sizeof memory->words + size);
}

static void answer(struct ring *ring, enum need need) {
    uint64_t *words = memory_of(ring)->words;
    /* With clocks that differ between cores, the ring may not be empty yet. */
    take(ring, ring->head, UINT64_MAX);
    if (need == NEED_RELEASE)
        return begin_hold(ring, owner_of(ring), words[0], site_number(words[0]));
    if (need == NEED_CHANCE) {
        plan_holds(words[0], site_number(words[0]), words[1]);
    } else if (need == NEED_SHAPE) {
        struct shape *shape = shape_slot(arena, words[0]);
        const uint64_t *found = pass_on_question(ASK_SHAPE, ring).words;
        shape->traits = found[0], shape->size = found[1], shape->displacement_scale = found[2];
        __atomic_store_n(&shape->key, words[0], __ATOMIC_RELEASE);
    } else if (need != NEED_ROOM) {
        struct answer found = pass_on_question(need == NEED_REGION ? ASK_REGION : ASK_FRAME, ring);
        memcpy(words, found.words, found.count * sizeof *words);
        pools_version += need == NEED_REGION && words[1];
    }
    if (need != NEED_ROOM)
        note_activity();
    let_go(ring);
}

static void serve_rings(void) {
    static uint32_t needs[MAX_RINGS];
    uint32_t used = arena->rings_used, core;
    for (uint32_t i = 0; i < used; i++)
        needs[i] = __atomic_load_n(&arena->rings[i].need, __ATOMIC_ACQUIRE);
    uint64_t now = __builtin_ia32_rdtscp(&core);
    __builtin_ia32_lfence();
    drain(now);
    for (uint32_t i = 0; i < used; i++)
        if (needs[i])
            answer(&arena->rings[i], needs[i]);
    end_holds();
}

static void on_mark_wanted(int number) {
    (void)number;
    may_want_mark = true;
    __atomic_fetch_add(&arena->doorbell, 1, __ATOMIC_SEQ_CST);
}

static void listen_for_marks(void) {
    sigaction(SIGIO, &(struct sigaction){.sa_handler = on_mark_wanted, .sa_flags = SA_RESTART},
              NULL);
    fcntl(settings.marks, F_SETOWN, getpid());
    fcntl(settings.marks, F_SETFL, O_ASYNC | O_NONBLOCK);
    may_want_mark = true;
}

/* A mark goes by the command's first thread, so it waits until there is one. */
static bool take_wish_for_mark(void) {
    char byte;
    if (!may_want_mark || !announced_threads)
        return false;
    may_want_mark = false;
    return read(settings.marks, &byte, 1) == 1;
}

static void record_mark(void) {
    record(&(struct thread){.number = 1}, (struct event){.kind = EVENT_INPUT});
    send(settings.marks, "m", 1, MSG_NOSIGNAL);
}

static void notice_escape(const struct ring *ring) {
    if (ring->is_escaping)
        tell(TELL_ESCAPE, memory_of(ring)->text, strnlen(memory_of(ring)->text, MAX_PATH));
}

/* A zombie still answers to its id, and may hold the store lock. */
static bool has_ended(const struct ring *ring, bool holds_lock) {
    int32_t tid = __atomic_load_n(&ring->tid, __ATOMIC_ACQUIRE);
    if (!tid || (!holds_lock && ring->state == RING_CLOSED))
        return ring->state == RING_CLOSED;
    if (holds_lock ? is_running(tid) : !kill(tid, 0) || errno != ESRCH)
        return false;
    /* A thread also loses its id by an exec, which may be under way or over. */
    if (__atomic_load_n(&ring->is_replacing, __ATOMIC_ACQUIRE) && is_running(ring->pid))
        return false;
    return __atomic_load_n(&ring->tid, __ATOMIC_ACQUIRE) == tid;
}

static void free_ended_rings(bool looks_for_the_dead) {
    for (uint32_t i = 0; i < arena->rings_used; i++) {
        struct ring *ring = &arena->rings[i];
        bool holds_lock = arena->store_lock == i + 1 || ring->loading;
        if (ring->state == RING_FREE || !(looks_for_the_dead || ring->state == RING_CLOSED) ||
            !has_ended(ring, holds_lock))
            continue;
        __sync_bool_compare_and_swap(&arena->store_lock, i + 1, 0);
        ring->loading = 0;
        forget_hold(ring);
        if (ring->head != ring->tail)
            continue;
        notice_escape(ring);
        free(owners[i]);
        owners[i] = NULL;
        ring->pid = ring->tid = ring->need = 0;
        ring->is_escaping = ring->is_replacing = ring->has_begun = false;
        __atomic_fetch_sub(&arena->rings_open, 1, __ATOMIC_SEQ_CST);
        __atomic_store_n(&ring->state, RING_FREE, __ATOMIC_RELEASE);
    }
}

/* Above the program's limit if that is the usual one, so that it can open as many as alone. */
static int keep_descriptors(void) {
    struct rlimit own, raised;
    getrlimit(RLIMIT_NOFILE, &own);
    rlim_t base = own.rlim_cur < USUAL_DESCRIPTORS ? own.rlim_cur : USUAL_DESCRIPTORS;
    if (base + KEPT_DESCRIPTORS > own.rlim_max)
        base = own.rlim_max - KEPT_DESCRIPTORS;
    raised = (struct rlimit){own.rlim_max, own.rlim_max};
    setrlimit(RLIMIT_NOFILE, &raised);
    for (int i = 0; i < KEPT_DESCRIPTORS; i++)
        dup2(kept[i], base + i);
    setrlimit(RLIMIT_NOFILE, &own);
    return base;
}

/* Where the hard limit cannot rise, the program gets what is left. */
static void make_room_for_probe(void) {
    struct rlimit own;
    getrlimit(RLIMIT_AS, &own);
    struct rlimit wanted = {with_probe(own.rlim_cur), with_probe(own.rlim_max)};
    if (setrlimit(RLIMIT_AS, &wanted)) {
        own.rlim_cur = wanted.rlim_cur < own.rlim_max ? wanted.rlim_cur : own.rlim_max;
        setrlimit(RLIMIT_AS, &own);
    }
}

/* Runs in the command's process. Returns an error number. */
static int start_under_probe(char *program, char **arguments, char **environment) {
    int base = keep_descriptors();
    make_room_for_probe();
    arena->surroundings.client_output = base + KEPT_CLIENT_OUTPUT;
    long result =
        exec_under_probe((struct exec){AT_FDCWD, 0, program, arguments, environment, base, 0});
    return result == EXEC_NOT_FOLLOWED ? ENOEXEC : -result;
}

static void open_arena(void) {
    kept[KEPT_ARENA] = memfd_create("bento", MFD_CLOEXEC);
    sighandler_t inherited = signal(SIGXFSZ, SIG_IGN);
    if (ftruncate(kept[KEPT_ARENA], ring_memory_offset(MAX_RINGS)))
        fail(FAILED_SYSTEM, errno);
    signal(SIGXFSZ, inherited);
    arena = map_arena(0, sizeof *arena);
    arena->records_files = settings.records_files;
    arena->records_stores = settings.detail >= DETAIL_STORES;
    arena->records_order = settings.detail >= DETAIL_ORDER;
    arena->records_loads = settings.records_loads;
    arena->all_is_pm = settings.all_is_pm && arena->records_stores;
    kept[KEPT_PROBE] = settings.probe, kept[KEPT_SOCKET] = settings.socket;
    kept[KEPT_CLIENT_OUTPUT] = settings.client_output;
    for (int i = 0; i < KEPT_DESCRIPTORS; i++)
        fcntl(kept[i], F_SETFD, FD_CLOEXEC);
    arena->collector = getpid();
    start_notes(&arena->surroundings);
    arena->site_words = arena->rings_used = arena->rings_open = 1;
    arena->rings[0].state = RING_OPEN;
    start_holds(arena);
}

int main(int argc, char **argv) {
    supervisor_start(argc, argv);
    open_arena();
    fcntl(settings.marks, F_SETFD, FD_CLOEXEC);
    pid_t command = launch_command(NULL, start_under_probe);
    if (settings.marks >= 0)
        listen_for_marks();
    int final_status = SIGKILL, status;
    for (unsigned polls = 1; !stop_requested; polls++) {
        uint32_t doorbell = __atomic_load_n(&arena->doorbell, __ATOMIC_ACQUIRE);
        bool wants_mark = take_wish_for_mark();
        serve_rings();
        if (wants_mark)
            record_mark();
        free_ended_rings(polls % POLLS_BETWEEN_SWEEPS == 0);
        pid_t ended = waitpid(-1, &status, __WALL | WNOHANG);
        if (ended < 0 || __atomic_load_n(arena->refusal, __ATOMIC_ACQUIRE))
            break;
        if (ended == command)
            final_status = status;
        if (!ended)
            wait_on(&arena->doorbell, doorbell, arena->threads_held ? 1 : POLL_MILLISECONDS);
    }
    if (__atomic_load_n(arena->refusal, __ATOMIC_ACQUIRE))
        tell(TELL_REFUSAL, arena->refusal, strlen(arena->refusal));
    kill_descendants();
    drain(UINT64_MAX);
    for (uint32_t i = 0; i < arena->rings_used; i++)
        notice_escape(&arena->rings[i]);
    finish_trace(final_status);
    return 0;
}
