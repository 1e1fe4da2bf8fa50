/* What a command's processes share: the window, barriers and the notice.
 *
 * They share a System V segment, which needs no file or descriptor, can be found again after exec
 * by its number, and vanishes with its last user. */
#include "preload.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/shm.h>
#include <unistd.h>

#define FAMILY_VARIABLE "BENTO_WINDOW_FAMILY"

/* Nothing wakes a waiter when a member is killed, so it looks this often. */
enum { LOOK_MILLISECONDS = 50 };

struct family *family;
static int segment;

#define FOR_EACH_MEMBER(member)                                                                    \
    for (struct member *member = family->members; member < family->members + family->members_used; \
         member++)

static int found_family(size_t window) {
    segment = shmget(IPC_PRIVATE, sizeof *family, 0600);
    if (segment < 0)
        return errno;
    struct family *new = shmat(segment, NULL, 0);
    int error = new == (void *)-1 ? errno : 0;
    shmctl(segment, IPC_RMID, NULL);
    if (error || NEXT(getrandom)(&new->cookie, sizeof new->cookie, 0) < 0)
        return error ? error : errno;
    new->head = getpid();
    new->launcher = getppid();
    new->window = window & -PAGE_BYTES;
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    for (int i = 0; i < MOST_MEMBERS; i++)
        pthread_mutex_init(&new->members[i].alive, &attributes);
    char name[64];
    snprintf(name, sizeof name, "%d:%" PRIx64, segment, new->cookie);
    /* bash has a setenv of its own, which does not work this early. */
    if (NEXT(setenv)(FAMILY_VARIABLE, name, true) != 0)
        return errno;
    family = new;
    return 0;
}

int find_family(size_t window) {
    const char *name = getenv(FAMILY_VARIABLE);
    uint64_t cookie;
    struct shmid_ds status;
    if (!name || sscanf(name, "%d:%" SCNx64, &segment, &cookie) != 2)
        return found_family(window);
    /* A family of its own would miss the notice that the command is given. */
    if (shmctl(segment, IPC_STAT, &status) != 0)
        return errno == EACCES ? EACCES : found_family(window);
    struct family *known = status.shm_segsz == sizeof *family ? shmat(segment, NULL, 0) : NULL;
    if (!known || known == (void *)-1)
        return found_family(window);
    if (known->cookie != cookie) {
        shmdt(known);
        return found_family(window);
    }
    family = known;
    return 0;
}

bool is_last_of_family(void) {
    struct shmid_ds status;
    return shmctl(segment, IPC_STAT, &status) == 0 && status.shm_nattch == 1;
}

/* Locks a place whose saver is gone. Its files are unknown here, so its debt costs a full sync. */
static bool take_over(struct member *member) {
    int error = pthread_mutex_trylock(&member->alive);
    if (error == EOWNERDEAD)
        pthread_mutex_consistent(&member->alive);
    else if (error)
        return false;
    if (member->owing)
        NEXT(sync)();
    member->owing = member->saved_for_notice = false;
    member->untold_error = 0;
    member->unsaved = 0;
    member->completed = member->requested;
    if (atomic_exchange(&member->active, false)) {
        family->members_active--;
        pmri_announce(&family->progress);
    }
    return true;
}

static void clear_if_dead(struct member *member) {
    if (member->active && take_over(member))
        pthread_mutex_unlock(&member->alive);
}

struct member *join_family(void) {
    for (int i = 0; i < MOST_MEMBERS; i++) {
        if (!take_over(&family->members[i]))
            continue;
        int used = family->members_used;
        while (used <= i && !atomic_compare_exchange_weak(&family->members_used, &used, i + 1))
            continue;
        family->members_active++;
        family->members[i].active = true;
        return &family->members[i];
    }
    return NULL;
}

static size_t family_unsaved(void) {
    size_t total = 0;
    FOR_EACH_MEMBER(member)
        total += member->unsaved;
    return total;
}

bool try_reserve(size_t bytes, bool save_early) {
    /* Of two processes that race for the last room, at least one sees the other's claim. */
    process->member->unsaved += bytes;
    size_t total = family_unsaved();
    bool fits = total <= family->window;
    if (!fits)
        process->member->unsaved -= bytes;
    if (!fits || (save_early && total > family->window / 2))
        FOR_EACH_MEMBER(member)
            if (member->unsaved && !atomic_exchange(&member->wants_room, true))
                pmri_announce(&member->doorbell);
    return fits;
}

void wait_for_progress(unsigned seen) {
    int64_t now = pmri_nanoseconds() / 1000000, next = family->next_search_for_dead;
    /* Processes in different time namespaces disagree about the clock. */
    if (now >= next || now < next - LOOK_MILLISECONDS) {
        family->next_search_for_dead = now + LOOK_MILLISECONDS;
        FOR_EACH_MEMBER(member)
            clear_if_dead(member);
    }
    pmri_await(&family->progress, seen, LOOK_MILLISECONDS);
}

void save_member(struct member *member) {
    unsigned ticket = ++member->requested;
    pmri_announce(&member->doorbell);
    for (;;) {
        unsigned seen = family->progress.count;
        if (!member->active || (int)(member->completed - ticket) >= 0)
            return;
        wait_for_progress(seen);
    }
}

int barrier(void) {
    int error = 0;
    if (!process)
        return 0;
    FOR_EACH_MEMBER(member) {
        if (!member->owing && !member->untold_error)
            continue;
        struct section section;
        enter_section(&section);
        clear_if_dead(member);
        if (member->owing)
            save_member(member);
        leave_section(&section);
        error = error ? error : member->untold_error;
    }
    return error;
}

void give_notice(void) {
    family->notice = true;
    FOR_EACH_MEMBER(member)
        if (!member->saved_for_notice)
            pmri_announce(&member->doorbell);
}

void wait_for_final_saves(void) {
    FOR_EACH_MEMBER(member)
        for (;;) {
            unsigned seen = family->progress.count;
            if (!member->active || member->saved_for_notice)
                break;
            wait_for_progress(seen);
        }
}
