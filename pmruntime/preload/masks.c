/* A store to a pool with SIGSEGV blocked would kill the process, so no thread may block it. */
#include "preload.h"

static const sigset_t *without_faults(const sigset_t *set, sigset_t *copy) {
    if (!set)
        return NULL;
    *copy = *set;
    sigdelset(copy, SIGSEGV);
    return copy;
}

EXPORT int pthread_sigmask(int how, const sigset_t *set, sigset_t *earlier) {
    sigset_t copy;
    return NEXT(pthread_sigmask)(how, how == SIG_UNBLOCK ? set : without_faults(set, &copy),
                                 earlier);
}

EXPORT int sigprocmask(int how, const sigset_t *set, sigset_t *earlier) {
    int error = pthread_sigmask(how, set, earlier);
    return error ? fail_with(error) : 0;
}

EXPORT int pthread_attr_setsigmask_np(pthread_attr_t *attributes, const sigset_t *set) {
    sigset_t copy;
    return NEXT(pthread_attr_setsigmask_np)(attributes, without_faults(set, &copy));
}

/* libc calls a timer's function with every signal blocked, even after the timer is deleted. So each
 * function gets an entry for good, which passes on its number. */
typedef void timer_function(union sigval);
enum { TIMER_ENTRIES = 256, ENTRY_BYTES = 16 };
static timer_function *_Atomic timer_functions[TIMER_ENTRIES];
extern char timer_entries[] __attribute__((visibility("hidden")));
__asm__(".pushsection .text; .balign 16; timer_entries: .set entry, 0; .rept 256;"
        "endbr64; mov $entry, %esi; jmp run_timer_function; .balign 16; .set entry, entry + 1;"
        ".endr; .popsection");

__attribute__((used)) void run_timer_function(union sigval value, int entry) {
    pmri_mask_signal(SIG_UNBLOCK, SIGSEGV);
    timer_functions[entry](value);
}

EXPORT int timer_create(clockid_t clock, struct sigevent *event, timer_t *timer) {
    if (!event || event->sigev_notify != SIGEV_THREAD)
        return NEXT(timer_create)(clock, event, timer);
    struct sigevent copy = *event;
    for (int entry = 0; entry < TIMER_ENTRIES; entry++) {
        timer_function *held = NULL, *wanted = event->sigev_notify_function;
        if (atomic_compare_exchange_strong(&timer_functions[entry], &held, wanted) ||
            held == wanted) {
            copy.sigev_notify_function = (timer_function *)(timer_entries + ENTRY_BYTES * entry);
            break;
        }
    }
    return NEXT(timer_create)(clock, &copy, timer);
}
