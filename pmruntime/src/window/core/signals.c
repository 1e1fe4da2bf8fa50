/* Handling a signal first, and then passing it on as the kernel would have delivered it. */
#include "core.h"

struct sigaction pmri_program_actions[NSIG];

struct sigaction pmri_exclusive_action(void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler,
                               .sa_flags = SA_SIGINFO | SA_ONSTACK | flags};
    sigfillset(&action.sa_mask);
    return action;
}

void pmri_mask_signal(int how, int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    NEXT(pthread_sigmask)(how, &only, NULL);
}

bool pmri_is_fault(int number, const siginfo_t *info) {
    return info->si_code > 0 && (number == SIGSEGV || number == SIGBUS || number == SIGILL ||
                                 number == SIGFPE || number == SIGTRAP || number == SIGSYS);
}

void pmri_take_default_action(int number) {
    NEXT(signal)(number, SIG_DFL);
    raise(number);
    pmri_mask_signal(SIG_UNBLOCK, number);
}

void pmri_pass_on(int number, siginfo_t *info, ucontext_t *context, bool was_exclusive) {
    struct sigaction action = pmri_program_actions[number];
    if (has_handler(&action)) {
        if (action.sa_flags & SA_RESETHAND)
            pmri_program_actions[number].sa_handler = SIG_DFL;
        if (!(action.sa_flags & SA_NODEFER))
            sigaddset(&action.sa_mask, number);
        if (was_exclusive && sigorset(&action.sa_mask, &action.sa_mask, &context->uc_sigmask) == 0)
            pthread_sigmask(SIG_SETMASK, &action.sa_mask, NULL);
        /* The kernel too gives every handler all three arguments. */
        action.sa_sigaction(number, info, context);
    } else if (number == SIGSEGV && pmri_is_fault(number, info)) {
        NEXT(signal)(number, SIG_DFL); /* The fault recurs on return, with its usual result. */
    } else if (action.sa_handler == SIG_DFL) {
        pmri_take_default_action(number);
    }
}
