/* A traced address space, and the write protection of its PM. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "observer.h"

static void *duplicate(const void *block, size_t size) {
    return size ? memcpy(allocate(size), block, size) : NULL;
}

struct process *create_process(pid_t tid, const struct process *parent) {
    struct process *process = allocate(sizeof *process);
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/mem", tid);
    process->memory = open(path, O_RDWR);
    if (process->memory < 0 && errno != ENOENT && errno != ESRCH)
        fail(errno == EACCES || errno == EPERM ? FAILED_PTRACE : FAILED_SYSTEM, errno);
    if (!parent)
        return process;
    process->started = parent->started;
    process->is_open = parent->is_open;
    process->on_fault = parent->on_fault;
    process->on_trap = parent->on_trap;
    process->syscall_instruction = parent->syscall_instruction;
    process->space.layout = parent->space.layout;
    process->guards = duplicate(parent->guards, parent->guard_count * sizeof *parent->guards);
    process->guard_count = parent->guard_count;
    for (size_t i = 0; i < parent->instructions.capacity; i++) {
        struct table_entry entry = parent->instructions.entries[i];
        size_t size = sizeof(struct instruction);
        if (entry.value)
            memcpy(table_obtain(&process->instructions, entry.key, size), entry.value, size);
    }
    return process;
}

void release_process(struct process *process) {
    if (--process->users)
        return;
    close(process->memory);
    table_destroy(&process->instructions);
    free(process->space.ranges);
    free(process->guards);
    free(process);
}

bool read_memory(const struct task *task, uint64_t address, void *buffer, size_t size) {
    struct iovec here = {buffer, size}, there = {(void *)address, size};
    return process_vm_readv(task->thread.tid, &here, 1, &there, 1, 0) == (ssize_t)size;
}

const struct guard *guard_at(const struct process *process, uint64_t address) {
    for (size_t i = 0; i < process->guard_count; i++)
        if (process->guards[i].start <= address && address < process->guards[i].end)
            return &process->guards[i];
    return NULL;
}

void add_guard(struct process *process, struct guard guard) {
    if (guard.start >= guard.end)
        return;
    process->guards = realloc(process->guards, (process->guard_count + 1) * sizeof guard);
    if (!process->guards)
        fail(FAILED_SYSTEM, ENOMEM);
    process->guards[process->guard_count++] = guard;
}

void remove_guards(struct process *process, uint64_t start, uint64_t end) {
    for (size_t i = process->guard_count; i--;) {
        struct guard old = process->guards[i];
        if (old.end <= start || end <= old.start)
            continue;
        process->guards[i] = process->guards[--process->guard_count];
        add_guard(process, (struct guard){old.start, start, old.protection});
        add_guard(process, (struct guard){end, old.end, old.protection});
    }
}

void inject_syscall(struct task *task, uint64_t number, const uint64_t arguments[4]) {
    pid_t tid = task->thread.tid;
    struct user_regs_struct saved = task->registers, *registers = &task->registers;
    uint64_t mask, all_but_trap = ~(1ull << (SIGTRAP - 1));
    if (task->stop >> 16 == PTRACE_EVENT_EXEC || ptrace(PTRACE_GETSIGMASK, tid, sizeof mask, &mask))
        return;
    ptrace(PTRACE_SETSIGMASK, tid, sizeof mask, &all_but_trap);
    registers->rip = task->process->syscall_instruction;
    registers->orig_rax = -1;
    registers->rax = number;
    registers->rdi = arguments[0];
    registers->rsi = arguments[1];
    registers->rdx = arguments[2];
    registers->r10 = arguments[3];
    task->registers_changed = true;

    int postponed = 0;
    while (registers->rip == task->process->syscall_instruction && !stop_requested) {
        int signal = run_to_trap(task, PTRACE_SINGLESTEP);
        if (signal < 0 && task->stop >> 16 != PTRACE_EVENT_STOP)
            return;
        if (signal == SIGSEGV || signal == SIGSYS)
            fail(FAILED_SYSTEM, EFAULT);
        if (signal)
            postponed = signal < 0 ? SIGSTOP : signal;
        task->stop = 0;
    }
    if (registers->rax && !stop_requested)
        fail(FAILED_SYSTEM, -registers->rax);
    ptrace(PTRACE_SETSIGMASK, tid, sizeof mask, &mask);
    if (postponed)
        syscall(SYS_tgkill, task->thread.pid, tid, postponed);
    *registers = saved;
    task->registers_changed = true;
}

void guard_pools(struct task *task) {
    const struct space *space = &task->process->space;
    for (size_t i = 0; i < space->count; i++) {
        const struct range *range = &space->ranges[i];
        if (range->pm && range->shared && range->protection & PROT_WRITE) {
            struct guard guard = {range->start, range->end, range->protection};
            remove_guards(task->process, guard.start, guard.end);
            add_guard(task->process, guard);
            set_writable(task, guard.start, guard.end, false);
        }
    }
}

void set_writable(struct task *task, uint64_t start, uint64_t end, bool writable) {
    for (size_t i = 0; i < task->process->guard_count && !task->process->is_open; i++) {
        struct guard guard = task->process->guards[i];
        uint64_t low = (start > guard.start ? start : guard.start) & -PAGE_BYTES;
        uint64_t high = end < guard.end ? end : guard.end;
        uint64_t readable = (guard.protection | PROT_READ) & ~PROT_WRITE;
        uint64_t arguments[4] = {low, high - low, writable ? guard.protection : readable};
        if (low < high)
            inject_syscall(task, SYS_mprotect, arguments);
    }
}

void set_pm_open(struct task *task, bool is_open) {
    task->process->is_open = false;
    set_writable(task, 0, UINT64_MAX, is_open);
    task->process->is_open = is_open;
}
