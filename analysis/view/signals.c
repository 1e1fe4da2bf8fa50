/* A signal that comes before the supervisor has taken up a call cuts that call short, so a handler
 * without SA_RESTART would make stat or open fail with EINTR. A process that installs one is traced
 * until its next exec, only to have such calls restarted. */
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <sys/file.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "view.h"

/* The kernel's own error numbers for a call that a signal has cut short. */
enum { RESTART_IF_ASKED = 512, RESTART_ALWAYS = 513 };

/* A thread that the command wants to trace itself, and the call that waits for that. */
static struct {
    pid_t tid;
    uint64_t id;
} wanted;

/* Faults are the thread's own, and the others end a run. Nearly every server catches them. */
static bool may_interrupt_work(int number) {
    const int others[] = {SIGSEGV, SIGBUS,  SIGFPE,  SIGILL, SIGTRAP, SIGSYS,
                          SIGABRT, SIGPIPE, SIGXFSZ, SIGINT, SIGQUIT, SIGTERM};
    for (size_t i = 0; i < COUNT(others); i++)
        if (number == others[i])
            return false;
    return true;
}

static bool seize(pid_t tid) {
    const long follows =
        PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC;
    return !ptrace(PTRACE_SEIZE, tid, 0, follows);
}

static void seize_sibling(pid_t tid, void *found_more) { *(bool *)found_more |= seize(tid); }

long handle_sigaction(void) {
    struct {
        void (*handler)(int);
        unsigned long flags;
    } action;
    if (caller.tid == view.tracer || !may_interrupt_work(caller.call.arguments[0]) ||
        read_memory(caller.call.arguments[1], &action, sizeof action) ||
        action.handler == SIG_DFL || action.handler == SIG_IGN || action.flags & SA_RESTART)
        return RUN_IN_KERNEL;
    char threads[32];
    snprintf(threads, sizeof threads, "/proc/%d/task", caller.tid);
    for (bool found_more = seize(caller.tid); found_more;) {
        found_more = false;
        each_number(threads, seize_sibling, &found_more);
    }
    return RUN_IN_KERNEL;
}

/* A thread has one tracer, and a debugger or a leak checker comes first. */
long handle_ptrace(void) {
    long request = caller.call.arguments[0];
    bool is_own = request == PTRACE_TRACEME;
    pid_t tid = is_own ? caller.tid : (pid_t)caller.call.arguments[1];
    if ((!is_own && request != PTRACE_ATTACH && request != PTRACE_SEIZE) || wanted.tid ||
        ptrace(PTRACE_INTERRUPT, tid, 0, 0))
        return RUN_IN_KERNEL;
    wanted.tid = tid;
    wanted.id = caller.id;
    /* The caller cannot stop, to be let go, until it has an answer. */
    return is_own ? -RESTART_ALWAYS : ANSWERED;
}

/* Whether the call could have been waiting even with no supervisor. */
static bool may_wait(void) {
    enum syscall_effect effect = effect_of(&caller.call);
    if (effect == EFFECT_LOCK)
        return !(ARGUMENT(FLAGS) & (LOCK_NB | LOCK_UN));
    if (effect != EFFECT_WRITE && effect != EFFECT_CONNECT)
        return effect == EFFECT_WAIT || effect == EFFECT_COPY || effect == EFFECT_FCNTL;
    struct pollfd socket = {borrow_descriptor(ARGUMENT(FD)), POLLOUT, 0};
    bool is_blocking = socket.fd < 0 || !(fcntl(socket.fd, F_GETFL) & O_NONBLOCK);
    return is_blocking && !(ARGUMENT(FLAGS) & MSG_DONTWAIT) && poll(&socket, 1, 0) < 1;
}

static void restart_if_cut_short(pid_t tid) {
    struct user_regs_struct r;
    if (ptrace(PTRACE_GETREGS, tid, 0, &r) || (long)r.orig_rax < 0 ||
        (long)r.rax != -RESTART_IF_ASKED || !is_handled(r.orig_rax))
        return;
    meet_caller(0, tid, &(struct call){r.orig_rax, {r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9}});
    if (!may_wait())
        ptrace(PTRACE_POKEUSER, tid, offsetof(struct user_regs_struct, rax), -(long)RESTART_ALWAYS);
    leave_caller();
}

void resume_tracee(pid_t tid, int status) {
    int event = status >> 16;
    long number = WIFSTOPPED(status) && !event ? WSTOPSIG(status) : 0;
    if (number)
        restart_if_cut_short(tid);
    if (tid == wanted.tid || event == PTRACE_EVENT_EXEC)
        ptrace(PTRACE_DETACH, tid, 0, number);
    else if (event == PTRACE_EVENT_STOP && WSTOPSIG(status) != SIGTRAP)
        ptrace(PTRACE_LISTEN, tid, 0, 0);
    else if (WIFSTOPPED(status))
        ptrace(PTRACE_CONT, tid, 0, number);
    if (tid == wanted.tid) {
        send_answer(wanted.id, RUN_IN_KERNEL);
        wanted.tid = 0;
    }
}
