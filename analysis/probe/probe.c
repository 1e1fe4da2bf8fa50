#include "probe.h"

#include "arena.h"
#include "kernel.h"

enum {
    CACHED_THREADS = 512,
    GLIBC_TID_OFFSET = 0x2d0,
    NEAR_STACK = 1 << 16,
    PREFETCH_RECORDS = 16,
    CLAIM_ATTEMPTS = 20,
    NAP_MILLISECONDS = 50,
};

/* Each instrumented file has its own, and fork wipes it. */
struct cache {
    bool has_tid_in_tls, is_introduced;
    struct ring *rings[CACHED_THREADS];
};

/* bento finds these eight bytes in the probe's code, and replaces them. */
volatile int64_t probe_arena_id = 0x44495f414e455241;
static struct arena *arena;
static struct cache *cache;
static bool is_off;

static bool is_error(long result) { return result < 0 && result > -PAGE_BYTES; }

/* Threads may race here. The losers' mappings are wasted, and harmless. */
static __attribute__((noinline)) bool attach(void) {
    long shared = kernel(__NR_shmat, probe_arena_id, 0, 0, 0);
    long own =
        kernel(__NR_mmap, 0, sizeof *cache, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    if (is_error(shared) || is_error(own) || ((struct arena *)shared)->magic != ARENA_MAGIC) {
        is_off = true;
        return false;
    }
    kernel(__NR_madvise, own, sizeof *cache, MADV_WIPEONFORK, 0);
    kernel(__NR_madvise, shared, sizeof *arena, MADV_DONTDUMP, 0);
    struct arena *none = NULL;
    __atomic_compare_exchange_n(&arena, &none, (struct arena *)shared, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
    __atomic_store_n(&cache, (struct cache *)own, __ATOMIC_RELEASE);
    return true;
}

static void ring_doorbell(void) {
    __atomic_fetch_add(&arena->doorbell, 1, __ATOMIC_SEQ_CST);
    wake(&arena->doorbell);
}

/* False if the collector has gone, and the program is on its own from now on. */
static __attribute__((noinline)) bool request(struct ring *ring, enum need need) {
    __atomic_store_n(&ring->need, need, __ATOMIC_RELEASE);
    ring_doorbell();
    while (!is_off && __atomic_load_n(&ring->need, __ATOMIC_ACQUIRE))
        if (wait_on(&ring->need, need, NAP_MILLISECONDS) == -ETIMEDOUT)
            is_off = kernel(__NR_kill, arena->collector, 0, 0, 0) == -ESRCH;
    return !is_off;
}

static struct ring *claim_ring(int32_t tid) {
    for (uint32_t i = 0; i < MAX_RINGS; i++) {
        struct ring *ring = &arena->rings[i];
        int32_t nobody = 0;
        if (ring->tid || !__atomic_compare_exchange_n(&ring->tid, &nobody, tid, false,
                                                      __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
            continue;
        for (uint32_t used = arena->rings_used; used <= i;)
            __atomic_compare_exchange_n(&arena->rings_used, &used, i + 1, false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST);
        return ring;
    }
    return NULL;
}

static struct ring *new_ring(int32_t tid) {
    struct ring *ring;
    /* The collector frees the rings of threads that have ended. */
    for (int attempt = 0; !(ring = claim_ring(tid)); attempt++) {
        if (attempt == CLAIM_ATTEMPTS || arena->threads_lost) {
            arena->threads_lost = 1;
            return NULL;
        }
        uint32_t never = 0;
        wait_on(&never, 0, NAP_MILLISECONDS);
    }
    return ring;
}

static int32_t tid_in_tls(void) {
    int32_t tid;
    __asm__ volatile("movl %%fs:%c1, %0" : "=r"(tid) : "i"(GLIBC_TID_OFFSET));
    return tid;
}

/* Whether the cheap way to learn the thread's id works. Under Pin, fs is not the program's. */
static bool tls_holds(int32_t tid) {
#ifdef PROBE_UNDER_PIN
    return (void)tid, false;
#else
    return (cache->has_tid_in_tls || is_readable(segment_base(ARCH_GET_FS) + GLIBC_TID_OFFSET)) &&
           tid_in_tls() == tid;
#endif
}

static void hold(struct ring *ring, bool busy) {
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    ring->busy = busy;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

static __attribute__((noinline)) struct ring *find_ring(uint64_t stack) {
    if (is_off || (!cache && !attach()))
        return NULL;
    int32_t tid = kernel(__NR_gettid, 0, 0, 0, 0);
    struct ring *ring = cache->rings[tid % CACHED_THREADS];
    if (!ring || ring->tid != tid || ring->busy) {
        ring = NULL;
        for (uint32_t i = 0; i < arena->rings_used && !ring; i++)
            if (arena->rings[i].tid == tid && !arena->rings[i].busy)
                ring = &arena->rings[i];
    }
    if (!ring && !(ring = new_ring(tid)))
        return NULL;
    hold(ring, true);
    if (!ring->pid || !cache->is_introduced) {
        ring->pid = kernel(__NR_getpid, 0, 0, 0, 0);
        request(ring, cache->is_introduced ? NEED_ROOM : NEED_REFRESH);
        cache->is_introduced = true;
    }
    ring->non_temporal = false;
    ring->stack = stack;
    cache->rings[tid % CACHED_THREADS] = ring;
    if (!cache->has_tid_in_tls && tls_holds(tid))
        cache->has_tid_in_tls = true;
    return ring;
}

/* The stack tells a thread from one that clone made with the same thread-local storage. */
static inline struct ring *acquire_ring(void) {
    uint64_t stack = (uint64_t)__builtin_frame_address(0);
    const struct cache *known = __atomic_load_n(&cache, __ATOMIC_ACQUIRE);
    if (known && known->has_tid_in_tls && !is_off) {
        uint32_t tid = tid_in_tls();
        struct ring *ring = known->rings[tid % CACHED_THREADS];
        if (ring && (uint32_t)ring->tid == tid && !ring->busy &&
            stack - ring->stack + NEAR_STACK < 2 * NEAR_STACK) {
            hold(ring, true);
            return ring;
        }
    }
    return find_ring(stack);
}

static uint64_t read_word(uint64_t address) { return *(const uint64_t *)address; }

static inline uint32_t site_of(struct ring *ring, struct frame frame) {
    const struct path *paths = arena->paths;
    uint32_t parent = PATH_ROOT + ring->layout, site = 0;
    do {
        uint32_t slot = path_slot(paths, parent, frame.pc);
        if (paths[slot].pc != frame.pc || paths[slot].parent != parent) {
            ring->question[0] = parent;
            ring->question[1] = frame.pc;
            if (!request(ring, NEED_PATH) || (slot = ring->answer) == PATH_SLOTS)
                break;
        }
        site = paths[slot].site;
        parent = slot;
    } while (unwind(&paths[parent], &frame, read_word));
    return site;
}

void probe_instruction(uint32_t kind, uint64_t address, uint64_t pc, uint64_t sp, uint64_t bp) {
    /* This faults where the flush would, and before anything is held. */
    uint64_t hash = kind <= EVENT_CLWB ? hash_line((uint64_t *)(address & -LINE_BYTES)) : 0;
    struct ring *ring = acquire_ring();
    if (!ring)
        return;
    bool is_store = kind == PROBE_NON_TEMPORAL;
    if (!is_store || !ring->non_temporal) {
        uint32_t site = is_store ? 0 : site_of(ring, (struct frame){pc, sp, bp});
        uint64_t head = ring->head;
        if (head - __atomic_load_n(&ring->tail, __ATOMIC_ACQUIRE) >= RING_RECORDS)
            request(ring, NEED_ROOM);
        struct record *records = arena->records[ring - arena->rings];
        __asm__("prefetchw %0" : : "m"(records[(head + PREFETCH_RECORDS) % RING_RECORDS]));
        uint64_t time = arena->rings_used > 1 ? __builtin_ia32_rdtsc() : 0;
        records[head % RING_RECORDS] = (struct record){time, address, hash, site, kind};
        __atomic_store_n(&ring->head, head + 1, __ATOMIC_RELEASE);
        ring->non_temporal = is_store || (ring->non_temporal && kind <= EVENT_CLWB);
    }
    hold(ring, false);
}

static void copy_text(struct ring *ring, const char *text) {
    size_t length = 0;
    for (; length < sizeof ring->text - 1; length++) {
        uint64_t address = (uint64_t)text + length;
        if (((!length || address % PAGE_BYTES == 0) && !is_readable(address)) || !text[length])
            break;
        ring->text[length] = text[length];
    }
    ring->text[length] = 0;
}

static bool is_of_interest(uint64_t number, const uint64_t arguments[4]) {
    switch (number) {
    case __NR_mmap:
        return arguments[2] & PROT_EXEC || arguments[3] & (MAP_SHARED | MAP_FIXED);
    case __NR_mprotect:
    case __NR_munmap:
    case __NR_mremap:
    case __NR_execve:
    case __NR_execveat:
    case __NR_exit_group:
    case __NR_setuid:
    case __NR_setreuid:
    case __NR_setresuid:
        return true;
    }
    return false;
}

void probe_syscall(uint64_t number, const uint64_t arguments[4]) {
    struct ring *ring = is_of_interest(number, arguments) ? acquire_ring() : NULL;
    if (!ring)
        return;
    ring->question[0] = number;
    for (int i = 0; i < 3; i++)
        ring->question[i + 1] = arguments[i];
    if (number == __NR_execve || number == __NR_execveat)
        copy_text(ring, (const char *)arguments[number == __NR_execveat]);
    ring->remapping = request(ring, NEED_SYSCALL) && ring->answer;
    if (number == __NR_mmap && arguments[3] & MAP_SHARED)
        ring->remapping = true;
    hold(ring, false);
}

void probe_after_syscall(void) {
    struct ring *ring = cache ? acquire_ring() : NULL;
    if (!ring)
        return;
    if (ring->remapping)
        request(ring, NEED_REFRESH);
    ring->remapping = false;
    hold(ring, false);
}

void probe_dlopen(const char *name) {
    struct ring *ring = acquire_ring();
    if (!ring)
        return;
    copy_text(ring, name);
    request(ring, NEED_DLOPEN);
    hold(ring, false);
}

void probe_dlclose(void) {
    struct ring *ring = acquire_ring();
    if (!ring)
        return;
    request(ring, NEED_REFRESH);
    hold(ring, false);
}
