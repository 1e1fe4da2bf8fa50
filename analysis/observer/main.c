/* Gives each task its turn, and sorts out why it stopped. */
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "observer.h"

/* What a task does after a stop. */
enum sequel {
    RUN,         /* its own code */
    FINISH_CALL, /* a system call that the others have to wait for */
    LEAVE,       /* a system call, while the others run */
    SLEEP,       /* until job control wakes it */
};

static enum sequel handle_event(struct task *task, int event, int signal) {
    if (event == PTRACE_EVENT_STOP && signal != SIGTRAP)
        return SLEEP;
    if (event == PTRACE_EVENT_EXEC) {
        replace_process(task);
        task->in_syscall = true;
        task->watched.call.number = task->registers.orig_rax;
    } else if (event != PTRACE_EVENT_STOP) {
        claim_child(task);
    }
    return task->in_syscall ? LEAVE : RUN;
}

static void handle_signal(struct task *task, int signal) {
    siginfo_t info;
    if (!task->process || ptrace(PTRACE_GETSIGINFO, task->thread.tid, 0, &info)) {
        task->signal = signal;
        return;
    }
    if (signal == SIGTRAP && info.si_code == SI_KERNEL) {
        struct instruction *hit = table_find(&task->process->instructions, task->registers.rip - 1);
        if (hit && hit->planted) {
            task->registers.rip--;
            task->registers_changed = true;
            note_own_trap(task->process, SIGTRAP);
            execute(task, hit);
            return;
        }
    }
    if (signal == SIGSEGV && info.si_code == SEGV_ACCERR &&
        guard_at(task->process, (uint64_t)info.si_addr)) {
        struct instruction *store = instruction_at(task, task->registers.rip);
        if (store->is.traits & WRITES) {
            note_own_trap(task->process, SIGSEGV);
            execute(task, store);
            return;
        }
    }
    task->signal = signal;
}

static enum sequel handle_stop(struct task *task) {
    int signal = WSTOPSIG(task->stop), event = task->stop >> 16;
    task->stop = 0;
    if (!task->stack_top)
        task->stack_top = task->registers.rsp;
    if (event || signal == (SIGTRAP | 0x80))
        restore_lifted();
    if (event)
        return handle_event(task, event, signal);
    if (signal != (SIGTRAP | 0x80)) {
        handle_signal(task, signal);
        return RUN;
    }
    task->in_syscall = !task->in_syscall;
    if (task->in_syscall)
        return enter_syscall(task) ? FINISH_CALL : LEAVE;
    leave_syscall(task);
    return RUN;
}

/* Steps into the signal's handler. Without one, the step would run an instruction unseen, so a
 * breakpoint stands in the way. */
static void deliver_while_stepping(struct task *task) {
    struct instruction *here = instruction_at(task, task->registers.rip);
    bool was_planted = here->planted;
    set_planted(task->process, here, true);
    int signal = run_to_trap(task, PTRACE_SINGLESTEP);
    set_planted(task->process, here, was_planted);
    if (signal > 0)
        task->signal = signal;
    if (signal == 0 && task->registers.rip == here->is.address + 1) {
        task->registers.rip--;
        task->registers_changed = true;
    }
}

/* The kernel is about to move the task back to a system call that a signal interrupted. */
static bool will_restart(const struct task *task) {
    enum { FIRST_RESTART_CODE = 512, LAST_RESTART_CODE = 516 };
    int64_t error = -task->registers.rax;
    return (int64_t)task->registers.orig_rax >= 0 && error >= FIRST_RESTART_CODE &&
           error <= LAST_RESTART_CODE;
}

/* Returns false if the next instruction has to run freely. */
static bool step(struct task *task) {
    if (!must_step(task) || will_restart(task))
        return false;
    struct instruction *next = instruction_at(task, task->registers.rip);
    if ((next->is.traits & IS_SYSCALL && !task->signal) || !next->is.length)
        return false;
    if (task->signal)
        deliver_while_stepping(task);
    else if (next->exit_count && !next->planted)
        run_stretch(task, next);
    else
        execute(task, next);
    return true;
}

static bool turn_is_over(struct task *task) {
    if (!slice_over || task->needs_open_pm)
        return false;
    slice_over = 0;
    return others_are_ready(task);
}

static void take_turn(struct task *task) {
    if (task->stop && !load_registers(task)) {
        task->stop = 0;
        task->state = TASK_AWAY;
    }
    while (task->state == TASK_READY && !stop_requested) {
        enum sequel sequel = task->stop ? handle_stop(task) : RUN;
        if (task->stop || task->state != TASK_READY)
            continue;
        if (sequel == SLEEP || sequel == LEAVE || !task->process) {
            resume(task, sequel == SLEEP ? PTRACE_LISTEN
                         : task->process ? PTRACE_SYSCALL
                                         : PTRACE_CONT);
            return;
        }
        if (sequel == RUN && turn_is_over(task))
            return;
        if (sequel == RUN && task->process->is_open && !task->signal &&
            !is_open_pm_needed(task->process))
            set_pm_open(task, false);
        restore_action(task);
        if (task->stop || task->state != TASK_READY || (sequel == RUN && step(task)))
            continue;
        resume(task, PTRACE_SYSCALL);
        if (!await_stop(task, sequel == RUN))
            return;
    }
}

/* Each traced process costs a descriptor. */
static void allow_many_files(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

int main(int argc, char **argv) {
    supervisor_start(argc, argv);
    start_notes(surroundings);
    start_tasks();
    allow_many_files();
    for (struct task *task; (task = next_ready_task());) {
        take_turn(task);
        restore_lifted();
    }
    if (stop_requested)
        kill_descendants();
    finish_trace(command_status());
    return 0;
}
