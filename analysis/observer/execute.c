/* Carrying out one instruction under observation. */
#include <sys/ptrace.h>

#include "observer.h"

enum {
    MAX_COMPARED_PAGES = 32, /* a scatter of 16 elements that each cross a page */
    BELOW_STACK_POINTER = 4096,
    LARGEST_STACK = 1 << 30,
    DIRECTION_FLAG = 1 << 10,
};

static void skip(struct task *task, const struct description *is) {
    task->registers.rip = is->address + is->length;
    task->registers_changed = true;
}

/* False if the line cannot be read, and so the flush has to fault. */
static bool observe_flush(struct task *task, const struct description *is) {
    uint64_t address = operand_address(&task->registers, is), line[LINE_BYTES / 8];
    if (!read_memory(task, address & -LINE_BYTES, line, sizeof line))
        return false;
    uint32_t site = site_at(task, &task->registers);
    record_flush(&task->thread, is->kind, site, address, hash_line(line));
    watch_flush(task, address, is->kind != EVENT_CLFLUSH);
    return true;
}

static void observe_fence(struct task *task, const struct description *is) {
    record_fence(&task->thread, is->kind, site_at(task, &task->registers));
    restore_lifted();
    watch_fence(task);
}

/* Only the outermost of nested calls is recorded. */
static void observe_call(struct task *task, const struct description *is) {
    const struct user_regs_struct *registers = &task->registers;
    uint64_t back;
    if (is->traits & ENDS_CALL && registers->rsp == task->call_stack) {
        uint32_t site = site_at(task, registers);
        record(&task->thread,
               (struct event){.kind = EVENT_CALL_RETURN, .site = site, .offset = registers->rax});
        task->call_stack = 0;
    }
    if (is->traits & STARTS_CALL && registers->rsp + sizeof back > task->call_stack &&
        read_memory(task, registers->rsp, &back, sizeof back)) {
        uint32_t site = site_at(task, registers);
        record(&task->thread,
               (struct event){.kind = EVENT_CALL_ENTER, .site = site, .offset = registers->rdi});
        task->call_stack = registers->rsp + sizeof back;
        struct instruction *after = instruction_at(task, back);
        after->is.traits |= ENDS_CALL;
        set_planted(task->process, after, true);
    }
}

/* Returns as run_to_trap does. A repeated instruction runs to its end, not for one round. */
static int step_over(struct task *task, struct instruction *instruction) {
    const struct description *is = &instruction->is;
    struct instruction *next =
        is->traits & IS_REPEATED ? instruction_at(task, is->address + is->length) : NULL;
    bool was_planted = instruction->planted, next_was_planted = next && next->planted;
    set_planted(task->process, instruction, false);
    if (next)
        set_planted(task->process, next, true);
    int signal = run_to_trap(task, next ? PTRACE_CONT : PTRACE_SINGLESTEP);
    if (next)
        set_planted(task->process, next, next_was_planted);
    if (next && signal == 0)
        skip(task, is);
    set_planted(task->process, instruction, was_planted);
    return signal;
}

/* One instruction's store. The bounds are those that it may reach, until it has run. */
struct store {
    struct user_regs_struct before;
    uint64_t start, end;
    bool uses_sp, uses_bp;
    size_t page_count;
    struct {
        uint64_t start;
        uint8_t bytes[PAGE_BYTES];
    } pages[MAX_COMPARED_PAGES];
};

static void set_bounds(struct store *store, const struct description *is, uint64_t rounds) {
    uint64_t first = operand_address(&store->before, is), size = is->size * rounds;
    bool backward = is->traits & IS_REPEATED && store->before.eflags & DIRECTION_FLAG;
    store->start = backward ? first + is->size - size : first;
    store->end = store->start + size;
}

/* On a stack that the program made itself, as for a coroutine, only the current frame is known. */
static bool is_on_own_stack(const struct task *task, const struct store *store) {
    uint64_t sp = store->before.rsp, bp = store->before.rbp, top = task->stack_top;
    if (top - sp >= LARGEST_STACK)
        top = store->uses_bp && bp - sp < MAX_FRAME ? bp : sp;
    return store->uses_sp || (store->start + BELOW_STACK_POINTER >= sp && store->start < top);
}

static void keep_for_comparison(struct task *task, struct store *store, uint64_t page) {
    if (store->page_count == MAX_COMPARED_PAGES)
        return;
    store->pages[store->page_count].start = page;
    store->page_count += read_memory(task, page, store->pages[store->page_count].bytes, PAGE_BYTES);
}

/* For masked and scattered stores: opens each page that the instruction turns out to need. */
static int step_and_compare(struct task *task, struct instruction *instruction,
                            struct store *store) {
    for (uint64_t page = store->start & -PAGE_BYTES; page < store->end; page += PAGE_BYTES)
        if (guard_at(task->process, page) ? task->process->is_open : steps_always(task))
            keep_for_comparison(task, store, page);
    int signal;
    while ((signal = step_over(task, instruction)) == SIGSEGV) {
        siginfo_t info;
        size_t kept = store->page_count;
        if (ptrace(PTRACE_GETSIGINFO, task->thread.tid, 0, &info))
            break;
        uint64_t page = (uint64_t)info.si_addr & -PAGE_BYTES;
        if (guard_at(task->process, page))
            keep_for_comparison(task, store, page);
        if (store->page_count == kept)
            break;
        note_own_trap(task->process, SIGSEGV);
        set_writable(task, page, page + 1, true);
    }
    return signal;
}

/* Runs the store, and leaves a signal that interrupted it to be delivered. */
static bool perform(struct task *task, struct instruction *instruction, struct store *store) {
    const struct description *is = &instruction->is;
    if (emulate_store(task, is, store->start)) {
        skip(task, is);
        return true;
    }
    int signal;
    if (is->traits & WRITES_SOME) {
        signal = step_and_compare(task, instruction, store);
        store->end = store->start + (store->page_count ? 0 : is->size);
    } else {
        set_writable(task, store->start, store->end, true);
        signal = step_over(task, instruction);
    }
    siginfo_t info;
    if (signal > 0)
        ptrace(PTRACE_GETSIGINFO, task->thread.tid, 0, &info);
    if (!(is->traits & WRITES_SOME))
        set_writable(task, store->start, store->end, false);
    for (size_t i = 0; i < store->page_count; i++)
        set_writable(task, store->pages[i].start, store->pages[i].start + 1, false);
    if (signal > 0) {
        ptrace(PTRACE_SETSIGINFO, task->thread.tid, 0, &info);
        task->signal = signal;
    }
    if (is->traits & IS_REPEATED)
        set_bounds(store, is, store->before.rcx - task->registers.rcx);
    return is->traits & IS_REPEATED ? store->start < store->end : signal == 0;
}

static bool may_reach_pm(struct task *task, const struct store *store) {
    if (store->page_count || store->end - store->start > PAGE_BYTES)
        return true;
    if (steps_always(task))
        return !is_on_own_stack(task, store);
    return guard_at(task->process, store->start) || guard_at(task->process, store->end - 1);
}

static void observe_store(struct task *task, struct instruction *instruction) {
    static struct store store;
    const struct description *is = &instruction->is;
    store.before = task->registers;
    store.page_count = 0;
    store.uses_sp = is->base == offsetof(struct user_regs_struct, rsp) / 8 + 1;
    store.uses_bp = is->base == offsetof(struct user_regs_struct, rbp) / 8 + 1;
    set_bounds(&store, is, is->traits & IS_REPEATED ? store.before.rcx : 1);
    bool is_private = is_on_own_stack(task, &store);
    if (steps_always(task) && !is_private)
        keep_initial_content(task, store.start, store.end);
    if (!perform(task, instruction, &store))
        return;

    bool is_locked = is->traits & IS_LOCKED, bypasses = is->traits & IS_NON_TEMPORAL;
    bool is_visible = settings.detail >= DETAIL_ORDER && !is_private && store.start < store.end;
    bool reaches_pm = may_reach_pm(task, &store);
    if (!reaches_pm && !is_locked && !is_visible)
        return;
    struct event event = {.site = site_at(task, &store.before)};
    event.flags = (is_locked ? FLAG_LOCKED : 0) | (bypasses ? FLAG_NON_TEMPORAL : 0) |
                  (is->traits & IS_REPEATED ? FLAG_STRING : 0);
    reaches_pm =
        reaches_pm && !store.page_count && record_stores(task, event, store.start, store.end);
    for (size_t i = 0; i < store.page_count; i++)
        reaches_pm |=
            record_changes(task, event, store.pages[i].start, store.pages[i].bytes, PAGE_BYTES);
    if (is_locked)
        watch_fence(task);
    if (reaches_pm) {
        watch_pm_store(task, store.start, store.page_count ? store.start + is->size : store.end,
                       bypasses);
        return;
    }
    if (is_locked)
        record(&task->thread, (struct event){.kind = EVENT_LOCKED, .site = event.site});
    if (is_visible) {
        event.kind = EVENT_VISIBLE_STORE;
        event.size = store.end - store.start;
        record_at(&task->thread, event, store.start, NULL);
        watch_visible_store(task);
    }
}

void run_stretch(struct task *task, const struct instruction *start) {
    struct instruction *added[MAX_EXITS];
    size_t count = 0;
    for (size_t i = 0; i < start->exit_count; i++) {
        added[count] = instruction_at(task, start->exits[i]);
        count += !added[count]->planted;
    }
    for (size_t i = 0; i < count; i++)
        set_planted(task->process, added[i], true);
    resume(task, PTRACE_SYSCALL);
    bool stopped = await_stop(task, true);
    siginfo_t info;
    bool trapped = stopped && task->stop >> 8 == SIGTRAP &&
                   ptrace(PTRACE_GETSIGINFO, task->thread.tid, 0, &info) == 0 &&
                   info.si_code == SI_KERNEL;
    for (size_t i = 0; i < count; i++) {
        set_planted(task->process, added[i], false);
        if (trapped && task->registers.rip == added[i]->is.address + 1) {
            note_own_trap(task->process, SIGTRAP);
            task->registers.rip--;
            task->registers_changed = true;
            task->stop = trapped = 0;
        }
    }
    count_step(task);
}

void execute(struct task *task, struct instruction *instruction) {
    struct description *is = &instruction->is;
    if (is->traits & STARTS_PROGRAM)
        task->process->started = true;
    if (is->traits & (STARTS_CALL | ENDS_CALL))
        observe_call(task, is);
    if (is->traits & IS_NON_TEMPORAL) {
        task->thread.non_temporal = true;
        /* More of them before the next fence tell nothing new; those to PM fault anyway. */
        if (instruction->planted && !(is->traits & (STARTS_CALL | ENDS_CALL)))
            lift_until_restored(task->process, instruction);
    }

    /* Flushes and fences are skipped: the trap itself has done all that a program can see. */
    if (is->traits & IS_FENCE) {
        observe_fence(task, is);
        skip(task, is);
    } else if (is->traits & IS_FLUSH && observe_flush(task, is)) {
        skip(task, is);
    } else if (is->traits & WRITES && settings.detail >= DETAIL_STORES) {
        observe_store(task, instruction);
    } else {
        int signal = step_over(task, instruction);
        bool is_own_trap = signal == 0 && is->first_byte == 0xcc;
        task->signal = is_own_trap ? SIGTRAP : signal > 0 ? signal : 0;
    }
    count_step(task);
}
