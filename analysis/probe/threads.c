/* Threads and processes: each has a context, and a ring of its own. */
#include <asm/prctl.h>
#include <linux/sched.h>

#include "probe.h"

enum { STACK_BYTES = 1 << 20 };

static struct context *contexts;

static uint32_t open_ring(void) {
    for (unsigned attempts = 1; attempts < 4000; back_off(attempts++))
        for (uint32_t index = 0; index < MAX_RINGS; index++) {
            uint32_t state = RING_FREE, used;
            if (arena->rings[index].state ||
                !__atomic_compare_exchange_n(&arena->rings[index].state, &state, RING_OPEN, false,
                                             __ATOMIC_SEQ_CST, __ATOMIC_RELAXED))
                continue;
            while ((used = arena->rings_used) <= index)
                __sync_bool_compare_and_swap(&arena->rings_used, used, index + 1);
            __atomic_fetch_add(&arena->rings_open, 1, __ATOMIC_SEQ_CST);
            return index;
        }
    refuse("the command has more than 8,192 threads at once");
}

static void close_ring(struct ring *ring) {
    __atomic_store_n(&ring->state, RING_CLOSED, __ATOMIC_RELEASE);
}

static void attach_ring(struct context *context, uint32_t index) {
    long memory = KERNEL(SYS_mmap, context->memory, sizeof *context->memory, PROT_READ | PROT_WRITE,
                         MAP_SHARED | (context->memory ? MAP_FIXED : 0), kept_base + KEPT_ARENA,
                         ring_memory_offset(index));
    if (is_error(memory))
        refuse(NO_ADDRESS_SPACE);
    context->memory = (void *)memory;
    context->ring = &arena->rings[index];
    context->room = 0;
}

/* Needs the probe's lock. Its own stack lies below `stack`, and that for signals above. */
static struct context *new_context(void) {
    struct context *context = contexts;
    while (context && !__atomic_load_n(&context->is_free, __ATOMIC_ACQUIRE))
        context = context->next;
    if (!context) {
        size_t stacks = STACK_BYTES + SIGNAL_STACK_BYTES;
        char *memory = reserve(stacks + sizeof *context, PROT_READ | PROT_WRITE, 0);
        context = (void *)(memory + stacks);
        context->next = contexts;
        contexts = context;
    }
    struct context *next = context->next;
    struct ring_memory *memory = context->memory;
    memset(context, 0, offsetof(struct context, spans));
    context->self = context, context->next = next, context->memory = memory;
    context->stack = (uint64_t)context - SIGNAL_STACK_BYTES;
    context->actions = context->own_actions;
    return context;
}

/* bento's private view may answer getpid, so ids come from gettid. */
static void become(struct context *context, int32_t pid) {
    KERNEL(SYS_arch_prctl, ARCH_SET_GS, context);
    KERNEL(SYS_arch_prctl, ARCH_GET_FS, &context->fs_base);
    use_own_signal_stack(context);
    int32_t tid = KERNEL(SYS_gettid);
    context->ring->pid = pid ? pid : tid;
    __atomic_store_n(&context->ring->tid, tid, __ATOMIC_RELEASE);
    /* So threads are numbered in the order in which they were made. */
    if (arena->records_stores)
        log_event(context, (struct record){.kind = RECORD_THREAD});
    __atomic_store_n(&context->ring->has_begun, true, __ATOMIC_RELEASE);
    if (arena->may_hold)
        begin_holding(context);
}

struct context *first_context(uint32_t ring) {
    struct context *context = new_context();
    attach_ring(context, ring);
    context->stack_top = (uint64_t)__builtin_frame_address(0) + LARGEST_STACK / 2;
    become(context, 0);
    /* What an exec left set. */
    __atomic_store_n(&context->ring->is_replacing, false, __ATOMIC_RELEASE);
    context->ring->loading = 0;
    __sync_bool_compare_and_swap(&arena->store_lock, ring + 1, 0);
    return context;
}

_Noreturn void begin_child(struct context *context) {
    uint64_t flags = context->clone_flags;
    if (!(flags & CLONE_VM)) {
        for (struct context *other = contexts; other; other = other->next)
            other->is_free = other != context;
        attach_ring(context, context->child_ring);
        forget_private_mappings();
        context->span_count = context->watched.next_named = 0;
        unlock_probe();
    }
    if (context->registers[RSP] != context->parent_sp)
        context->stack_top = context->registers[RSP];
    become(context, flags & CLONE_THREAD ? context->parent_pid : 0);
    if (!(flags & CLONE_VFORK))
        pause_if_paced(context);
    context->next_pause = 0; /* and again at its first access, which may follow a barrier */
    if (flags & CLONE_CLEAR_SIGHAND)
        start_signals(context);
    context->registers[RAX] = 0;
    context->resume = code_for(context, context->pc_after_clone);
    unblock_signals(context);
    resume_program();
}

static struct context *context_for_child(struct context *parent, uint64_t flags, uint32_t ring) {
    struct context *child = new_context();
    memcpy(child->registers, parent->registers, sizeof child->registers);
    memcpy(child->own_actions, parent->actions, sizeof child->own_actions);
    child->flags = parent->flags;
    child->rare_flags = parent->rare_flags;
    child->signal_mask = parent->signal_mask;
    child->stack_top = parent->stack_top;
    if (flags & CLONE_VFORK)
        child->alternate_stack = parent->alternate_stack;
    if (flags & CLONE_SIGHAND)
        child->actions = parent->actions;
    attach_ring(child, ring);
    return child;
}

long start_thread(struct context *context, const struct call *call, uint64_t next_pc) {
    if (!block_signals(context))
        return INTERRUPTED;
    uint64_t flags = clone_flags(&context->watched);
    uint32_t index = open_ring();
    struct ring *ring = &arena->rings[index];
    /* A fork copies the probe's tables, so they must be whole. */
    lock_probe();
    struct context *child = flags & CLONE_VM ? context_for_child(context, flags, index) : context;
    child->clone_flags = flags;
    child->pc_after_clone = next_pc;
    child->child_ring = index;
    child->parent_pid = context->ring->pid;
    child->parent_sp = context->registers[RSP];
    if (child != context)
        unlock_probe();
    long result = clone_for_program(call, child);
    if (child == context)
        unlock_probe();
    if (is_error(result))
        close_ring(ring);
    for (unsigned attempts = 1; result > 0 && arena->records_stores && attempts < 2000 &&
                                !__atomic_load_n(&ring->has_begun, __ATOMIC_ACQUIRE) &&
                                ring->state == RING_OPEN;)
        back_off(attempts++);
    if (child != context && (is_error(result) || flags & CLONE_VFORK))
        child->is_free = true;
    unblock_signals(context);
    return result;
}

long end_thread(struct context *context, const struct call *call) {
    static uint32_t never_free;
    if (!block_signals(context))
        return INTERRUPTED;
    if (call->number == SYS_exit_group) {
        /* No other thread is then between a store and its record. The collector frees the lock. */
        lock_stores(context);
        close_ring(context->ring);
        KERNEL(SYS_exit_group, call->arguments[0]);
    }
    close_ring(context->ring);
    /* The first thread's context holds the signal actions of all. */
    bool is_reused =
        context->actions != context->own_actions && !(context->clone_flags & CLONE_VFORK);
    exit_thread(call->arguments[0], is_reused ? &context->is_free : &never_free);
}
