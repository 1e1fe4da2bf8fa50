/* Every handler of the program is called from here, whatever masks the program sets.
 *
 * That lets a section hold signals off with no system call, and shows when a wrapper is running in
 * a handler. */
#include "preload.h"

#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local struct {
    volatile int sections;
    _Atomic uint64_t postponed; /* bit n - 1 is signal n, as in the kernel */
    volatile uintptr_t handler_frame;
} thread __attribute__((tls_model("initial-exec")));

static atomic_bool has_pools;

void enter_section(struct section *section) {
    section->error = errno;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &section->cancel_state);
    thread.sections++;
}

void leave_section(const struct section *section) {
    pthread_setcancelstate(section->cancel_state, NULL);
    if (--thread.sections == 0 && thread.postponed) {
        uint64_t postponed = atomic_exchange(&thread.postponed, 0);
        NEXT(syscall)(SYS_rt_sigprocmask, SIG_UNBLOCK, &postponed, NULL, sizeof postponed);
    }
    errno = section->error;
}

bool is_in_section(void) { return thread.sections; }

/* A handler may leave by longjmp, which shows in that the stack is above its frame again. */
bool is_in_handler(void) {
    if ((uintptr_t)__builtin_frame_address(0) > thread.handler_frame)
        thread.handler_frame = 0;
    return thread.handler_frame;
}

void assume_handler(void) { thread.handler_frame = UINTPTR_MAX; }

/* The signal is sent again, and stays blocked until the section ends. A notice goes to the whole
 * process, since this section may be waiting for it to be handled. */
static void postpone(int number, siginfo_t *info, ucontext_t *context) {
    pmri_mask_signal(SIG_BLOCK, number);
    sigaddset(&context->uc_sigmask, number);
    thread.postponed |= (uint64_t)1 << (number - 1);
    if (number == SIGPWR && info->si_code != SI_TKILL)
        NEXT(syscall)(SYS_rt_sigqueueinfo, gettid(), number, info);
    else
        NEXT(syscall)(SYS_rt_tgsigqueueinfo, getpid(), gettid(), number, info);
}

static bool is_the_windows(int number) {
    return process && (number == SIGPWR || (number == SIGSEGV && has_pools));
}

/* These ask a program to end. Where it would simply die, it first saves what it owes. */
static bool would_end(int number, const struct sigaction *action) {
    return process && action->sa_handler == SIG_DFL &&
           (number == SIGTERM || number == SIGINT || number == SIGHUP || number == SIGQUIT);
}

static void on_signal(int number, siginfo_t *info, void *opaque) {
    ucontext_t *context = opaque;
    const struct sigaction *wanted = &pmri_program_actions[number];
    int error = errno;
    if ((thread.sections || thread.postponed) && !pmri_is_fault(number, info)) {
        postpone(number, info, context);
    } else if (!pmri_is_refused_store(info, context) ||
               !admit_store(info->si_addr, &context->uc_sigmask)) {
        uintptr_t outer_frame = thread.handler_frame;
        thread.handler_frame = (uintptr_t)__builtin_frame_address(0);
        /* The Boehm collector stops its threads with SIGPWR. That gets a save, but no stop. */
        bool is_power = process && number == SIGPWR;
        if (is_power &&
            !(info->si_code == SI_TKILL && info->si_pid == getpid() && has_handler(wanted)))
            take_notice(wanted->sa_handler != SIG_DFL);
        else if (is_power || would_end(number, wanted))
            barrier();
        else if (has_pools && number != SIGSEGV) /* It may have come in sigsuspend or ppoll. */
            pmri_mask_signal(SIG_UNBLOCK, SIGSEGV);
        errno = error;
        pmri_pass_on(number, info, context, is_the_windows(number));
        thread.handler_frame = outer_frame;
        return;
    }
    errno = error;
}

EXPORT int sigaction(int number, const struct sigaction *wanted, struct sigaction *earlier) {
    if (number <= 0 || number >= NSIG)
        return fail_with(EINVAL);
    struct sigaction known = pmri_program_actions[number], action = wanted ? *wanted : known;
    sigdelset(&action.sa_mask, SIGSEGV);
    bool is_exclusive = is_the_windows(number) || would_end(number, &action);
    if (wanted && (is_exclusive || has_handler(&action)) && action.sa_sigaction != on_signal &&
        !is_in_borrowed_memory()) {
        pmri_program_actions[number] = *wanted;
        int restart = has_handler(&action) ? action.sa_flags & SA_RESTART : SA_RESTART;
        action.sa_sigaction = on_signal;
        action.sa_flags = (action.sa_flags | SA_SIGINFO) & ~SA_RESETHAND;
        if (is_exclusive)
            action = pmri_exclusive_action(on_signal, restart);
    }
    struct sigaction before;
    if (NEXT(sigaction)(number, wanted ? &action : NULL, &before) != 0)
        return -1;
    if (earlier)
        *earlier = before.sa_sigaction == on_signal ? known : before;
    return 0;
}

void take_signal(int number) {
    struct sigaction action;
    pthread_mutex_lock(&process->lock);
    if (!(number == SIGSEGV && atomic_exchange(&has_pools, true)) &&
        !sigaction(number, NULL, &action))
        sigaction(number, &action, NULL);
    pthread_mutex_unlock(&process->lock);
}

/* libc's older ways to set a handler do not pass through the wrapper above. */
static bool interrupts[NSIG];

static sighandler_t set_handler(int number, sighandler_t handler, int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags}, earlier;
    return sigaction(number, &action, &earlier) == 0 ? earlier.sa_handler : SIG_ERR;
}

EXPORT sighandler_t signal(int number, sighandler_t handler) {
    return set_handler(number, handler, interrupts[(unsigned)number % NSIG] ? 0 : SA_RESTART);
}
ALIAS(ssignal, signal);
EXPORT sighandler_t bsd_signal(int number, sighandler_t handler) { return signal(number, handler); }

EXPORT sighandler_t sysv_signal(int number, sighandler_t handler) {
    return set_handler(number, handler, SA_RESETHAND | SA_NODEFER);
}
ALIAS(__sysv_signal, sysv_signal);

EXPORT int sigignore(int number) { return set_handler(number, SIG_IGN, 0) == SIG_ERR ? -1 : 0; }

EXPORT int siginterrupt(int number, int flag) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) != 0)
        return -1;
    interrupts[number] = flag;
    action.sa_flags = flag ? action.sa_flags & ~SA_RESTART : action.sa_flags | SA_RESTART;
    return sigaction(number, &action, NULL);
}

EXPORT sighandler_t sigset(int number, sighandler_t handler) {
    struct sigaction action = {.sa_handler = handler}, earlier;
    sigset_t only = {0}, before;
    if (sigaddset(&only, number) ||
        sigaction(number, handler == SIG_HOLD ? NULL : &action, &earlier))
        return SIG_ERR;
    pthread_sigmask(handler == SIG_HOLD ? SIG_BLOCK : SIG_UNBLOCK, &only, &before);
    return sigismember(&before, number) ? SIG_HOLD : earlier.sa_handler;
}
