/* System calls: following the address space, and passing those that touch files on to bento. */
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "observer.h"

enum { SYSCALL_LENGTH = 2, MAX_ERROR = 4095 };

static bool uses_files(uint64_t number) {
    switch (number) {
    case SYS_read:
    case SYS_readv:
    case SYS_write:
    case SYS_writev:
    case SYS_pwrite64:
    case SYS_pwritev:
    case SYS_pwritev2:
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendfile:
    case SYS_msync:
    case SYS_fsync:
    case SYS_fdatasync:
        return true;
    }
    return false;
}

static bool changes_memory(uint64_t number) {
    return number == SYS_mmap || number == SYS_munmap || number == SYS_mremap ||
           number == SYS_mprotect || number == SYS_pkey_mprotect;
}

/* If they ran meanwhile, one could die between a store and its record. */
static bool ends_other_threads(uint64_t number) {
    return number == SYS_execve || number == SYS_execveat || number == SYS_exit_group;
}

static void consult(struct task *task, enum request request) {
    const uint64_t *call = task->syscall;
    ask(request, WORDS(task->thread.pid, task->thread.tid, call[0], call[1], call[2], call[3],
                       call[4], call[5], call[6], task->registers.rax,
                       announce_thread(&task->thread), task->syscall_site));
}

bool enter_syscall(struct task *task) {
    struct user_regs_struct at = task->registers;
    const uint64_t call[] = {at.orig_rax, at.rdi, at.rsi, at.rdx, at.r10, at.r8, at.r9};
    uint64_t number = call[0];
    for (size_t i = 0; i < sizeof call / sizeof *call; i++)
        task->syscall[i] = call[i];
    at.rip -= SYSCALL_LENGTH;
    if (changes_memory(number) || number == SYS_rt_sigaction)
        task->process->syscall_instruction = at.rip;
    if (number == SYS_rt_sigaction)
        note_action(task, call[1], call[2]);
    if (task->retrying)
        return true;
    if (settings.detail >= DETAIL_STORES) {
        task->syscall_site = site_at(task, &at);
        record(&task->thread, (struct event){.kind = EVENT_SYSCALL,
                                             .site = task->syscall_site,
                                             .offset = number,
                                             .size = call[1]});
    }
    if (number == SYS_exit_group)
        refresh_space(&task->thread);
    return changes_memory(number) || ends_other_threads(number) || number == SYS_clone ||
           number == SYS_clone3 || number == SYS_fork || number == SYS_vfork;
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
    const uint64_t *call = task->syscall;
    uint64_t start = call[0] == SYS_mmap ? result : call[1], end = end_of(start, call[2]);
    bool is_code = call[0] != SYS_munmap && call[0] != SYS_mremap && call[3] & PROT_EXEC;
    if (call[0] == SYS_mmap) {
        if (!forget(task, start, end) && !is_code && !(call[4] & MAP_SHARED))
            return;
        if (call[4] & MAP_SHARED)
            consult(task, ASK_AFTER_SYSCALL);
    } else if (call[0] == SYS_munmap) {
        if (!forget(task, start, end))
            return;
    } else if (call[0] == SYS_mremap) {
        const struct guard *guard = guard_at(task->process, start);
        struct guard moved = {result, end_of(result, call[3]), guard ? guard->protection : 0};
        forget(task, start, end);
        forget(task, moved.start, moved.end);
        if (moved.protection)
            add_guard(task->process, moved);
    } else {
        remove_guards(task->process, start, end);
    }
    refresh_space(&task->thread);
    if (is_code)
        plant_breakpoints(task, start, end);
    if (settings.detail >= DETAIL_STORES)
        guard_pools(task);
}

static void record_input(struct task *task, uint64_t size) {
    const uint64_t *call = task->syscall;
    struct event event = {.site = task->syscall_site, .flags = FLAG_KERNEL};
    if (call[0] == SYS_read || call[0] == SYS_pread64 || call[0] == SYS_recvfrom)
        record_stores(task, event, call[2], call[2] + size);
    if (call[0] == SYS_getrandom)
        record_stores(task, event, call[1], call[1] + size);
    if (call[0] != SYS_readv && call[0] != SYS_preadv && call[0] != SYS_preadv2)
        return;
    struct iovec part;
    for (uint64_t at = call[2]; size && read_memory(task, at, &part, sizeof part);) {
        uint64_t start = (uint64_t)part.iov_base, used = part.iov_len < size ? part.iov_len : size;
        record_stores(task, event, start, start + used);
        size -= used;
        at += sizeof part;
    }
}

void leave_syscall(struct task *task) {
    uint64_t number = task->syscall[0], result = task->registers.rax;
    bool failed = result >= (uint64_t)-MAX_ERROR;
    if (task->registers.orig_rax != number)
        return; /* sigreturn: the registers are no longer the call's */
    if (task->retrying) {
        task->retrying = false;
        if (!failed)
            record_input(task, result);
        set_writable(task, 0, UINT64_MAX, false);
    } else if (result == (uint64_t)-EFAULT && task->process->guard_count) {
        /* The kernel may have wanted to write to PM: let it try again. */
        set_writable(task, 0, UINT64_MAX, true);
        task->retrying = task->registers_changed = true;
        task->registers.rip -= SYSCALL_LENGTH;
        task->registers.rax = number;
    }
    if (failed)
        return;
    if (changes_memory(number))
        follow_memory(task, result);
    if (settings.detail >= DETAIL_STORES && uses_files(number)) {
        send_events();
        consult(task, ASK_AFTER_SYSCALL);
    }
}
