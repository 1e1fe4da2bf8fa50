/* System calls: following the address space, and recording what the others do. */
#include <sys/mman.h>

#include "observer.h"

enum { SYSCALL_LENGTH = 2, RESTARTS_IF_ASKED = -512, ALWAYS_RESTARTS = -513 };

/* The kernel makes a call that does nothing instead, which the others wait for. */
static bool replace_call(struct task *task, int fate) {
    task->fate = fate;
    task->registers.orig_rax = SYS_getppid;
    task->registers_changed = true;
    return true;
}

uint32_t site_of_call(struct task *task) {
    struct user_regs_struct at = task->registers;
    at.rip -= SYSCALL_LENGTH;
    return site_at(task, &at);
}

static bool watches_files(const struct call *call) {
    return settings.detail >= DETAIL_STORES || (settings.records_files && may_change_files(call));
}

bool enter_syscall(struct task *task) {
    const struct user_regs_struct at = task->registers;
    struct call *call = &task->watched.call;
    *call = (struct call){(uint32_t)at.orig_rax, {at.rdi, at.rsi, at.rdx, at.r10, at.r8, at.r9}};
    enum syscall_effect effect = effect_of(call);
    task->watched.tid = task->thread.tid;
    task->fate = CALL_MADE;
    task->holds_others = false;
    if (effect == EFFECT_MAP || call->number == SYS_rt_sigaction)
        task->process->syscall_instruction = at.rip - SYSCALL_LENGTH;
    if (call->number == SYS_rt_sigaction)
        note_action(task, call->arguments[0], call->arguments[1]);
    if (settings.detail >= DETAIL_STORES) {
        expect_outputs(&task->watched);
        if (task->needs_open_pm && !task->process->is_open)
            return replace_call(task, CALL_PUT_OFF);
        task->watched.site = site_of_call(task);
        if (!log_entry(&task->watched))
            return replace_call(task, CALL_WITHHELD);
    }
    if (watches_files(call))
        before_file_call(&task->watched);
    if (effect == EFFECT_EXIT_GROUP)
        refresh_space(&task->thread);
    /* Those that end other threads: one could die between a store and its record. */
    return task->holds_others || effect == EFFECT_MAP || effect == EFFECT_CLONE ||
           effect == EFFECT_EXEC || effect == EFFECT_EXIT_GROUP;
}

static uint64_t end_of(uint64_t start, uint64_t size) {
    return (start + size + PAGE_BYTES - 1) & -PAGE_BYTES;
}

/* Returns whether anything known lay there. */
static bool forget(struct task *task, uint64_t start, uint64_t end) {
    const struct space *space = &task->process->space;
    bool known = false, code = false;
    for (size_t i = 0; i < space->count; i++) {
        bool overlaps = space->ranges[i].start < end && start < space->ranges[i].end;
        known |= overlaps;
        code |= overlaps && space->ranges[i].protection & PROT_EXEC;
    }
    if (code)
        forget_code(task->process, start, end);
    remove_guards(task->process, start, end);
    return known;
}

static void follow_memory(struct task *task, uint64_t result) {
    const struct call *call = &task->watched.call;
    uint64_t start = call->number == SYS_mmap ? result : argument(call, ROLE_START);
    uint64_t end = end_of(start, argument(call, ROLE_SIZE));
    bool is_code = argument(call, ROLE_MODE) & PROT_EXEC;
    bool maps_shared = call->number == SYS_mmap && argument(call, ROLE_FLAGS) & MAP_SHARED;
    if (call->number == SYS_mmap || call->number == SYS_munmap) {
        if (!forget(task, start, end) && !is_code && !maps_shared)
            return;
    } else if (call->number == SYS_mremap) {
        const struct guard *guard = guard_at(task->process, start);
        struct guard moved = {result, end_of(result, call->arguments[2]),
                              guard ? guard->protection : 0};
        forget(task, start, end);
        forget(task, moved.start, moved.end);
        if (moved.protection)
            add_guard(task->process, moved);
    } else {
        remove_guards(task->process, start, end);
    }
    if (maps_shared)
        tell(TELL_MAPPED, WORDS(task->thread.tid, (uint32_t)argument(call, ROLE_FD)));
    refresh_space(&task->thread);
    pools_version++;
    if (maps_shared)
        open_pool_file(task, start, argument(call, ROLE_FD));
    if (is_code)
        plant_breakpoints(task, start, end);
    if (settings.detail >= DETAIL_STORES)
        guard_pools(task);
}

/* Whether the call waits for others at times. Any other is interrupted only because a private view
 * keeps it waiting, which the program must not see. */
static bool may_wait(struct watched *watched) {
    struct stat status;
    switch (effect_of(&watched->call)) {
    case EFFECT_OPEN:
        return stat_path(watched, 0, &status) && !S_ISREG(status.st_mode) &&
               !S_ISDIR(status.st_mode);
    case EFFECT_OTHER:
        return watched->call.number != SYS_fstat && watched->call.number != SYS_fstatfs &&
               watched->call.number != SYS_rt_sigaction;
    case EFFECT_WRITE ... EFFECT_VMSPLICE:
    case EFFECT_READ:
    case EFFECT_IOCTL:
    case EFFECT_LOCK:
    case EFFECT_FCNTL:
    case EFFECT_CONNECT:
    case EFFECT_WAIT:
    case EFFECT_ASYNC:
        return true;
    default:
        return false;
    }
}

static void set_result(struct task *task, long result) {
    task->registers.rax = result;
    task->registers_changed = true;
}

void leave_syscall(struct task *task) {
    struct watched *watched = &task->watched;
    const struct call *call = &watched->call;
    long result = task->registers.rax;
    compare_kept(task, task->fate == CALL_MADE);
    if (task->fate == CALL_WITHHELD)
        return set_result(task, -ENOSYS);
    /* Also for a write to PM that the table does not know of. */
    if (task->fate == CALL_PUT_OFF ||
        (result == -EFAULT && task->process->guard_count && !task->process->is_open &&
         call->number != SYS_rt_sigreturn)) {
        set_pm_open(task, task->needs_open_pm = true);
        task->registers.rip -= SYSCALL_LENGTH;
        return set_result(task, call->number);
    }
    task->needs_open_pm = false;
    if (call->number == SYS_rt_sigreturn)
        return; /* the registers are no longer the call's */
    if (result == RESTARTS_IF_ASKED && !may_wait(watched))
        set_result(task, ALWAYS_RESTARTS);
    if (found_no_space(watched, result))
        record_loss(LOST_SPACE);
    if (is_error(result))
        return;
    if (effect_of(call) == EFFECT_MAP && has_argument(call, ROLE_START))
        follow_memory(task, result);
    if (settings.detail >= DETAIL_STORES)
        confirm_outputs(watched, result);
    if (watches_files(call))
        after_file_call(watched, result);
}
