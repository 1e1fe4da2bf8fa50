/* Routing SIGSEGV and SIGPWR to the process's windows, and on to whoever handled them before. */
#include "window.h"

#include <errno.h>
#include <semaphore.h>
#include <ucontext.h>

enum { MOST_WINDOWS = 64 };

/* The fault handler reads these without a lock, so it never looks into a window to find one. */
static struct slot {
    _Atomic uintptr_t start, end;
    struct window *_Atomic window;
} slots[MOST_WINDOWS];

static pthread_mutex_t slots_lock = PTHREAD_MUTEX_INITIALIZER;
static bool installed;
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

static void on_fault(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    uintptr_t address = (uintptr_t)info->si_addr;
    struct slot *slot = pmri_is_refused_store(info, context) ? slot_holding(address) : NULL;
    if (slot)
        pmri_window_admit_write(slot->window, address - slot->start);
    else
        pmri_pass_on(number, info, context, true);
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

static void *await_notices(void *unused) {
    /* A stopped writer has every signal blocked, and it may be the program's only thread. */
    pmri_mask_signal(SIG_UNBLOCK, SIGPWR);
    ucontext_t context;
    getcontext(&context);
    for (;;) {
        if (sem_wait(&notices) == 0) {
            save_every_window();
            pmri_pass_on(SIGPWR, &(siginfo_t){.si_signo = SIGPWR}, &context, false);
        }
    }
    return unused;
}

/* A child inherits neither the pools nor the threads. */
static void forget_in_child(void) {
    if (installed) {
        sigaction(SIGSEGV, &pmri_program_actions[SIGSEGV], NULL);
        sigaction(SIGPWR, &pmri_program_actions[SIGPWR], NULL);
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
    if (pthread_atfork(NULL, NULL, forget_in_child) != 0 ||
        !pmri_start_thread(&thread, await_notices, NULL))
        return PMR_ERR_NO_MEMORY;
    pthread_detach(thread);
    struct sigaction fault = pmri_exclusive_action(on_fault, 0);
    sigaction(SIGSEGV, &fault, &pmri_program_actions[SIGSEGV]);
    struct sigaction power = {.sa_handler = on_power_signal, .sa_flags = SA_RESTART};
    sigaction(SIGPWR, &power, &pmri_program_actions[SIGPWR]);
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
