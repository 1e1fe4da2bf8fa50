/* Routing SIGSEGV and SIGPWR to the process's windows, and on to whoever handled them before. */
#include "window.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <ucontext.h>

enum { MOST_WINDOWS = 64, FAULT_WAS_A_WRITE = 2 };

/* The fault handler reads these without a lock, so it never looks into a window to find one. */
static struct slot {
    _Atomic uintptr_t start, end;
    struct window *_Atomic window;
} slots[MOST_WINDOWS];

static pthread_mutex_t slots_lock = PTHREAD_MUTEX_INITIALIZER;
static bool installed;
static struct sigaction earlier_fault_action, earlier_power_action;
static sem_t notices;
static atomic_int pending_notices;

bool pmri_notice_is_pending(void) { return pending_notices > 0; }

static struct slot *slot_holding(uintptr_t address) {
    for (struct slot *slot = slots; slot < slots + MOST_WINDOWS; slot++) {
        uintptr_t start = slot->start;
        if (start && address >= start && address < slot->end && start == slot->start)
            return slot;
    }
    return NULL;
}

static void pass_fault_on(int number, siginfo_t *info, ucontext_t *context) {
    const struct sigaction *earlier = &earlier_fault_action;
    if (earlier->sa_handler == SIG_DFL || earlier->sa_handler == SIG_IGN) {
        /* A real fault recurs on return, now with its usual result. A sent one is sent again. */
        bool was_sent = info->si_code <= 0;
        if (!was_sent || earlier->sa_handler == SIG_DFL)
            signal(number, SIG_DFL);
        if (was_sent && earlier->sa_handler == SIG_DFL)
            raise(number);
        return;
    }
    sigset_t blocked;
    sigorset(&blocked, &context->uc_sigmask, &earlier->sa_mask);
    if (!(earlier->sa_flags & SA_NODEFER))
        sigaddset(&blocked, number);
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
    if (earlier->sa_flags & SA_RESETHAND)
        signal(number, SIG_DFL);
    if (earlier->sa_flags & SA_SIGINFO)
        earlier->sa_sigaction(number, info, context);
    else
        earlier->sa_handler(number);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    uintptr_t address = (uintptr_t)info->si_addr;
    bool is_write = ((ucontext_t *)context)->uc_mcontext.gregs[REG_ERR] & FAULT_WAS_A_WRITE;
    struct slot *slot = info->si_code == SEGV_ACCERR && is_write ? slot_holding(address) : NULL;
    if (slot)
        pmri_window_admit_write(slot->window, address - slot->start);
    else
        pass_fault_on(number, info, context);
    errno = saved_errno;
}

/* The interrupted thread may hold a window's lock, so the save happens on another. */
static void on_power_signal(int number) {
    (void)number;
    int saved_errno = errno;
    pending_notices++;
    sem_post(&notices);
    errno = saved_errno;
}

/* All writers stop before any save starts, so that the pools are saved from one moment. */
static void save_every_window(void) {
    pthread_mutex_lock(&slots_lock);
    for (struct slot *slot = slots; slot < slots + MOST_WINDOWS; slot++)
        if (slot->window)
            pmri_window_stop_writers(slot->window);
    pending_notices--;
    for (struct slot *slot = slots; slot < slots + MOST_WINDOWS; slot++)
        if (slot->window)
            pmri_window_report(slot->window, pmri_window_save(slot->window));
    pthread_mutex_unlock(&slots_lock);
}

static void pass_notice_on(void) {
    if (earlier_power_action.sa_handler == SIG_IGN)
        return;
    if (earlier_power_action.sa_handler == SIG_DFL) {
        signal(SIGPWR, SIG_DFL);
        raise(SIGPWR);
    } else if (earlier_power_action.sa_flags & SA_SIGINFO) {
        ucontext_t context;
        getcontext(&context);
        earlier_power_action.sa_sigaction(SIGPWR, &(siginfo_t){.si_signo = SIGPWR}, &context);
    } else {
        earlier_power_action.sa_handler(SIGPWR);
    }
}

static void *await_notices(void *unused) {
    /* A stopped writer has every signal blocked, and it may be the program's only thread. */
    sigset_t power;
    sigemptyset(&power);
    sigaddset(&power, SIGPWR);
    pthread_sigmask(SIG_UNBLOCK, &power, NULL);
    for (;;) {
        if (sem_wait(&notices) == 0) {
            save_every_window();
            pass_notice_on();
        }
    }
    return unused;
}

pmr_status pmri_start_quiet_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? PMR_ERR_NO_MEMORY : PMR_OK;
}

/* A child inherits neither the pools nor the threads. */
static void forget_in_child(void) {
    if (installed) {
        sigaction(SIGSEGV, &earlier_fault_action, NULL);
        sigaction(SIGPWR, &earlier_power_action, NULL);
    }
    for (struct slot *slot = slots; slot < slots + MOST_WINDOWS; slot++) {
        slot->start = 0;
        slot->window = NULL;
    }
    slots_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pending_notices = 0;
    installed = false;
}

static pmr_status install(void) {
    pthread_t thread;
    sem_init(&notices, 0, 0);
    if (pthread_atfork(NULL, NULL, forget_in_child) != 0)
        return PMR_ERR_NO_MEMORY;
    TRY(pmri_start_quiet_thread(&thread, await_notices, NULL));
    pthread_detach(thread);
    /* No other handler runs inside this one, since it might write to a pool too. */
    struct sigaction fault = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigfillset(&fault.sa_mask);
    sigaction(SIGSEGV, &fault, &earlier_fault_action);
    struct sigaction power = {.sa_handler = on_power_signal, .sa_flags = SA_RESTART};
    sigaction(SIGPWR, &power, &earlier_power_action);
    installed = true;
    return PMR_OK;
}

pmr_status pmri_window_register(struct window *window) {
    pthread_mutex_lock(&slots_lock);
    struct slot *slot = slots;
    while (slot < slots + MOST_WINDOWS && slot->window)
        slot++;
    pmr_status status = slot == slots + MOST_WINDOWS ? PMR_ERR_NO_MEMORY
                        : installed                  ? PMR_OK
                                                     : install();
    if (status == PMR_OK) {
        slot->window = window;
        slot->end = (uintptr_t)window->base + window->mapped_bytes;
        slot->start = (uintptr_t)window->base;
    }
    pthread_mutex_unlock(&slots_lock);
    return status;
}

void pmri_window_unregister(struct window *window) {
    pthread_mutex_lock(&slots_lock);
    struct slot *slot = slot_holding((uintptr_t)window->base);
    slot->start = 0;
    slot->window = NULL;
    pthread_mutex_unlock(&slots_lock);
}
