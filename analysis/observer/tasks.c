/* The traced threads: starting, waiting for and resuming them. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "observer.h"

enum { SLICE_MICROSECONDS = 2000 };

volatile sig_atomic_t slice_over;
static struct task *tasks; /* in the order in which they get their turn */
static pid_t command;
static int final_status = SIGKILL;

int command_status(void) { return final_status; }

static void end_slice(int number) {
    (void)number;
    slice_over = 1;
}

static void append(struct task *task) {
    struct task **link = &tasks;
    while (*link)
        link = &(*link)->next;
    *link = task;
    task->next = NULL;
}

static struct task *find_task(pid_t tid) {
    struct task *task = tasks;
    while (task && (task->thread.tid != tid || task->state == TASK_GONE))
        task = task->next;
    return task;
}

static struct task *obtain_task(pid_t tid) {
    struct task *task = find_task(tid);
    if (!task) {
        task = allocate(sizeof *task);
        task->thread.pid = task->thread.tid = tid;
        append(task);
    }
    return task;
}

static void join(struct task *task, struct process *process) {
    if (task->process)
        release_process(task->process);
    task->process = process;
    task->thread.space = &process->space;
    process->users++;
}

static void seize(pid_t child) {
    long options = PTRACE_O_EXITKILL | PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC |
                   PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK;
    if (ptrace(PTRACE_SEIZE, child, 0, options))
        fail(FAILED_PTRACE, errno);
}

void start_tasks(void) {
    command = launch_command(seize, NULL);
    obtain_task(command)->state = TASK_AWAY;
    catch_signal(SIGALRM, end_slice);
}

static void note_status(pid_t tid, int status) {
    if (!WIFSTOPPED(status)) {
        if (tid == command)
            final_status = status;
        if (find_task(tid))
            find_task(tid)->state = TASK_GONE;
        return;
    }
    struct task *task = obtain_task(tid);
    task->stop = status;
    if (task->state == TASK_AWAY)
        task->state = TASK_READY;
    /* A thread that calls exec takes over the leader's id, and its own never reports an end. */
    unsigned long former;
    if (status >> 16 == PTRACE_EVENT_EXEC && !ptrace(PTRACE_GETEVENTMSG, tid, 0, &former) &&
        (pid_t)former != tid && find_task(former))
        find_task(former)->state = TASK_GONE;
}

/* Notes one change of any task. False if no task is left, or if bento asked for the end. */
static bool collect(void) {
    int status;
    if (stop_requested)
        return false;
    pid_t tid = waitpid(-1, &status, __WALL);
    if (tid > 0)
        note_status(tid, status);
    return tid > 0 || errno == EINTR;
}

struct task *next_ready_task(void) {
    while (!stop_requested) {
        for (struct task **link = &tasks, *task; (task = *link);) {
            if (task->state != TASK_READY && task->state != TASK_GONE) {
                link = &task->next;
                continue;
            }
            *link = task->next;
            if (task->state == TASK_READY) {
                append(task);
                slice_over = 0;
                return task;
            }
            if (task->process)
                release_process(task->process);
            compare_kept(task, false);
            free(task);
        }
        if (!collect())
            break;
    }
    return NULL;
}

bool others_are_ready(const struct task *task) {
    /* A busy task would otherwise always be the one that waitpid reports. */
    int status;
    for (pid_t tid; (tid = waitpid(-1, &status, __WALL | WNOHANG)) > 0;)
        note_status(tid, status);
    for (const struct task *other = tasks; other; other = other->next)
        if (other != task && other->state == TASK_READY)
            return true;
    return false;
}

bool is_open_pm_needed(const struct process *process) {
    for (const struct task *task = tasks; task; task = task->next)
        if (task->process == process && task->needs_open_pm && task->state != TASK_GONE)
            return true;
    return false;
}

void claim_child(struct task *parent) {
    unsigned long tid;
    if (ptrace(PTRACE_GETEVENTMSG, parent->thread.tid, 0, &tid))
        return;
    uint64_t flags = clone_flags(&parent->watched);

    struct task *child = obtain_task(tid);
    join(child, flags & CLONE_VM ? parent->process : create_process(tid, parent->process));
    if (flags & CLONE_THREAD)
        child->thread.pid = parent->thread.pid;
    child->stack_top = flags & CLONE_VM ? 0 : parent->stack_top;
    child->state = child->stop ? TASK_READY : TASK_AWAY;
    announce_thread(&child->thread);

    struct timeval slice = {.tv_usec = SLICE_MICROSECONDS};
    setitimer(ITIMER_REAL, &(struct itimerval){slice, slice}, NULL);
}

void replace_process(struct task *task) {
    load_registers(task);
    task->signal = 0;
    join(task, create_process(task->thread.tid, NULL));
    task->stack_top = task->registers.rsp;
    task->unfenced = task->seeking_store = task->thread.non_temporal = false;
    task->call_stack = 0;
    announce_thread(&task->thread);
    refresh_space(&task->thread);
    plant_breakpoints(task, 0, UINT64_MAX);
}

void resume(struct task *task, int request) {
    if (task->state == TASK_GONE || task->stop)
        return;
    if (task->registers_changed)
        ptrace(PTRACE_SETREGS, task->thread.tid, 0, &task->registers);
    /* This fails only for a task that has been killed, whose end is reported next. */
    ptrace(request, task->thread.tid, 0, task->signal);
    task->registers_changed = false;
    task->signal = 0;
    task->state = TASK_AWAY;
}

bool load_registers(struct task *task) {
    task->registers_changed = false;
    return ptrace(PTRACE_GETREGS, task->thread.tid, 0, &task->registers) == 0;
}

/* An interruption can overtake the signal of a trap that the task has already hit. */
static bool trap_is_pending(const struct task *task) {
    enum { MAX_PENDING = 64 };
    siginfo_t pending[MAX_PENDING];
    struct __ptrace_peeksiginfo_args first = {.nr = MAX_PENDING};
    for (long i = ptrace(PTRACE_PEEKSIGINFO, task->thread.tid, &first, pending); i-- > 0;)
        if ((pending[i].si_signo == SIGTRAP || pending[i].si_signo == SIGSEGV) &&
            pending[i].si_code > 0)
            return true;
    return false;
}

bool await_stop(struct task *task, bool preemptible) {
    while (task->state == TASK_AWAY) {
        if (!collect())
            return false;
        if (task->stop >> 16 == PTRACE_EVENT_STOP && trap_is_pending(task)) {
            task->stop = 0;
            resume(task, PTRACE_SYSCALL);
        }
        if (preemptible && slice_over && task->state == TASK_AWAY) {
            slice_over = others_are_ready(task);
            if (slice_over && task->state == TASK_AWAY) {
                ptrace(PTRACE_INTERRUPT, task->thread.tid, 0, 0);
                preemptible = false;
            }
        }
    }
    return task->state == TASK_READY && load_registers(task);
}

int run_to_trap(struct task *task, int request) {
    note_own_trap(task->process, SIGTRAP);
    for (;;) {
        resume(task, request);
        if (!await_stop(task, false) || task->stop >> 16 == PTRACE_EVENT_EXEC)
            return -1;
        int signal = WSTOPSIG(task->stop);
        bool is_event = task->stop >> 16;
        if (is_event && signal != SIGTRAP)
            return -1; /* job control; the stop is left for the main loop */
        task->stop = 0;
        if (is_event)
            continue;
        siginfo_t info;
        if (signal != SIGTRAP || ptrace(PTRACE_GETSIGINFO, task->thread.tid, 0, &info))
            return signal;
        return info.si_code > 0 ? 0 : SIGTRAP;
    }
}
