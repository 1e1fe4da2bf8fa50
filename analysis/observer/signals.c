/* The observer's traps are SIGTRAP and SIGSEGV. If one comes while the program has it blocked, as
 * inside that signal's handler, the kernel discards the handler. It is put back before it is due.
 */
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "observer.h"

static struct action *action_for(struct process *process, uint64_t signal) {
    return signal == SIGSEGV ? &process->on_fault : signal == SIGTRAP ? &process->on_trap : NULL;
}

void note_action(struct task *task, uint64_t signal, uint64_t address) {
    struct action *action = action_for(task->process, signal);
    if (action && address)
        read_memory(task, address, &action->installed, sizeof action->installed);
}

void note_own_trap(struct process *process, int signal) {
    action_for(process, signal)->may_be_lost = true;
}

void restore_action(struct task *task) {
    int signal = task->signal;
    struct action *action = action_for(task->process, signal);
    if (!action || action->installed.handler <= (uint64_t)SIG_IGN)
        return;
    uint64_t size = sizeof action->installed, place = task->registers.rsp - RED_ZONE - size;
    siginfo_t info;
    if (action->may_be_lost && ptrace(PTRACE_GETSIGINFO, task->thread.tid, 0, &info) == 0 &&
        pwrite(task->process->memory, &action->installed, size, place) == (ssize_t)size) {
        task->signal = 0;
        inject_syscall(task, SYS_rt_sigaction, (uint64_t[]){signal, place, 0, sizeof(uint64_t)});
        ptrace(PTRACE_SETSIGINFO, task->thread.tid, 0, &info);
        task->signal = signal;
    }
    action->may_be_lost = false;
    if (action->installed.flags & SA_RESETHAND)
        action->installed.handler = 0;
}
