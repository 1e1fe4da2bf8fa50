/* SIGPWR and SIGSEGV come here first, whatever handlers and masks the program sets. */
#include "preload.h"

#include <sys/signalfd.h>
#include <ucontext.h>
#include <unistd.h>

enum { FAULT_WAS_A_WRITE = 2 };

/* What the program believes that it has installed. */
static struct disposition {
    atomic_bool taken;
    struct sigaction action;
} power, fault;

static struct disposition *disposition_of(int number) {
    struct disposition *found = number == SIGPWR ? &power : number == SIGSEGV ? &fault : NULL;
    return found && found->taken ? found : NULL;
}

static bool has_handler(const struct sigaction *action) {
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static void call_handler(int number, siginfo_t *info, ucontext_t *context) {
    struct sigaction *stored = &disposition_of(number)->action, action = *stored;
    sigset_t blocked;
    sigorset(&blocked, &context->uc_sigmask, &action.sa_mask);
    if (!(action.sa_flags & SA_NODEFER))
        sigaddset(&blocked, number);
    sigdelset(&blocked, SIGSEGV);
    if (action.sa_flags & SA_RESETHAND)
        stored->sa_handler = SIG_DFL;
    /* A fault that its own handler repeats then recurs until the stack is full, and so ends. */
    NEXT(pthread_sigmask)(SIG_SETMASK, &blocked, NULL);
    if (action.sa_flags & SA_SIGINFO)
        action.sa_sigaction(number, info, context);
    else
        action.sa_handler(number);
}

static void die_of(int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    NEXT(signal)(number, SIG_DFL);
    raise(number);
    NEXT(pthread_sigmask)(SIG_UNBLOCK, &only, NULL);
}

static void save_for_notice(void) {
    process->signalled = true;
    give_notice();
    wait_for_final_saves();
    show_failure();
}

static void survive_notice(void) {
    process->survived_notice = true;
    announce_change(&family->progress);
}

static void on_power(int number, siginfo_t *info, void *context) {
    int error = errno;
    /* The Boehm collector stops its threads with this signal. That gets a save, but no stop. */
    if (info->si_code == SI_TKILL && info->si_pid == getpid() && has_handler(&power.action)) {
        barrier();
    } else {
        save_for_notice();
        if (power.action.sa_handler == SIG_DFL) {
            die_of(number);
            NEXT(_exit)(128 + number); /* The first process of a container cannot kill itself. */
        }
        survive_notice();
    }
    if (has_handler(&power.action))
        call_handler(number, info, context);
    errno = error;
}

static void on_fault(int number, siginfo_t *info, void *opaque) {
    ucontext_t *context = opaque;
    int error = errno, cancel_state;
    bool is_store =
        info->si_code == SEGV_ACCERR && context->uc_mcontext.gregs[REG_ERR] & FAULT_WAS_A_WRITE;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    bool admitted = is_store && admit_store(info->si_addr, &context->uc_sigmask);
    pthread_setcancelstate(cancel_state, NULL);
    errno = error;
    if (admitted)
        return;
    if (has_handler(&fault.action))
        call_handler(number, info, context);
    else if (info->si_code > 0)
        NEXT(signal)(number, SIG_DFL); /* The fault recurs on return, with its usual result. */
    else if (fault.action.sa_handler == SIG_DFL)
        die_of(number);
}

static void install(int number, int restart, struct sigaction *earlier) {
    struct sigaction ours = {.sa_sigaction = number == SIGPWR ? on_power : on_fault,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | restart};
    sigfillset(&ours.sa_mask);
    NEXT(sigaction)(number, &ours, earlier);
}

/* These ask a program to end. Where it would simply die, it first saves what it owes. */
static bool asks_to_end(int number) {
    return number == SIGTERM || number == SIGINT || number == SIGHUP || number == SIGQUIT;
}

static void on_ending(int number) {
    int error = errno;
    barrier();
    die_of(number);
    errno = error;
}

static int set_ending(int number, struct sigaction *wanted, struct sigaction *earlier) {
    if (wanted && wanted->sa_handler == SIG_DFL && power.taken && !is_in_borrowed_memory()) {
        *wanted = (struct sigaction){.sa_handler = on_ending, .sa_flags = SA_RESTART | SA_ONSTACK};
        sigfillset(&wanted->sa_mask);
    }
    int result = NEXT(sigaction)(number, wanted, earlier);
    if (result == 0 && earlier && earlier->sa_handler == on_ending)
        *earlier = (struct sigaction){.sa_handler = SIG_DFL};
    return result;
}

void take_signal(int number) {
    struct disposition *disposition = number == SIGPWR ? &power : &fault;
    pthread_mutex_lock(&process->lock);
    if (!disposition->taken)
        install(number, SA_RESTART, &disposition->action);
    disposition->taken = true;
    struct sigaction now;
    for (int each = 1; number == SIGPWR && each <= SIGTERM; each++)
        if (asks_to_end(each) && !set_ending(each, NULL, &now) && now.sa_handler == SIG_DFL)
            set_ending(each, &now, NULL);
    pthread_mutex_unlock(&process->lock);
}

EXPORT int sigaction(int number, const struct sigaction *wanted, struct sigaction *earlier) {
    struct sigaction action;
    if (wanted) {
        action = *wanted;
        sigdelset(&action.sa_mask, SIGSEGV);
    }
    if (asks_to_end(number))
        return set_ending(number, wanted ? &action : NULL, earlier);
    struct disposition *disposition = disposition_of(number);
    if (!disposition || is_in_borrowed_memory())
        return NEXT(sigaction)(number, wanted ? &action : NULL, earlier);
    struct section section;
    enter_section(&section);
    struct sigaction before = disposition->action;
    if (wanted) {
        disposition->action = action;
        install(number, has_handler(&action) ? action.sa_flags & SA_RESTART : SA_RESTART, NULL);
    }
    leave_section(&section);
    if (earlier)
        *earlier = before;
    return 0;
}

static sighandler_t set_handler(int number, sighandler_t handler, int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags}, earlier;
    return sigaction(number, &action, &earlier) == 0 ? earlier.sa_handler : SIG_ERR;
}

EXPORT sighandler_t signal(int number, sighandler_t handler) {
    return disposition_of(number) || asks_to_end(number) ? set_handler(number, handler, SA_RESTART)
                                                         : NEXT(signal)(number, handler);
}

EXPORT sighandler_t bsd_signal(int number, sighandler_t handler) { return signal(number, handler); }

EXPORT sighandler_t sysv_signal(int number, sighandler_t handler) {
    return set_handler(number, handler, SA_RESETHAND | SA_NODEFER);
}

EXPORT sighandler_t __sysv_signal(int number, sighandler_t handler) {
    return sysv_signal(number, handler);
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
EXPORT sighandler_t sigset(int number, sighandler_t handler) {
    return (disposition_of(number) || asks_to_end(number)) && handler != SIG_HOLD
               ? set_handler(number, handler, 0)
               : NEXT(sigset)(number, handler);
}

EXPORT int sigignore(int number) { return set_handler(number, SIG_IGN, 0) == SIG_ERR ? -1 : 0; }

static const sigset_t *without(int number, const sigset_t *set, sigset_t *copy) {
    if (!set)
        return NULL;
    *copy = *set;
    sigdelset(copy, number);
    return copy;
}

/* A store to a pool with SIGSEGV blocked would kill the process. */
EXPORT int pthread_sigmask(int how, const sigset_t *set, sigset_t *earlier) {
    sigset_t copy;
    return NEXT(pthread_sigmask)(how, how == SIG_UNBLOCK ? set : without(SIGSEGV, set, &copy),
                                 earlier);
}

EXPORT int pthread_attr_setsigmask_np(pthread_attr_t *attributes, const sigset_t *set) {
    sigset_t copy;
    return NEXT(pthread_attr_setsigmask_np)(attributes, without(SIGSEGV, set, &copy));
}

EXPORT int sigprocmask(int how, const sigset_t *set, sigset_t *earlier) {
    int error = pthread_sigmask(how, set, earlier);
    return error ? fail_with(error) : 0;
}

/* A notice that the program read from a descriptor would never come here. */
EXPORT int signalfd(int descriptor, const sigset_t *set, int flags) {
    sigset_t copy;
    return NEXT(signalfd)(descriptor, without(SIGPWR, set, &copy), flags);
}

static int after_waiting(int number) {
    if (number == SIGPWR && process) {
        struct section section;
        enter_section(&section);
        save_for_notice();
        survive_notice();
        leave_section(&section);
    }
    return number;
}

EXPORT int sigwait(const sigset_t *set, int *number) {
    int error = NEXT(sigwait)(set, number);
    if (!error)
        after_waiting(*number);
    return error;
}

EXPORT int sigwaitinfo(const sigset_t *set, siginfo_t *info) {
    return after_waiting(NEXT(sigwaitinfo)(set, info));
}

EXPORT int sigtimedwait(const sigset_t *set, siginfo_t *info, const struct timespec *limit) {
    return after_waiting(NEXT(sigtimedwait)(set, info, limit));
}
