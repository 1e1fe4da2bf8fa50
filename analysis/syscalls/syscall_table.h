/* What each system call does, generated from bento/running/syscalls, whose table.py explains the
 * EFFECT_, ROLE_, TRAIT_ and EXTENT_ names. It needs no library and no relocation. */
#ifndef BENTO_SYSCALL_TABLE_H
#define BENTO_SYSCALL_TABLE_H

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>

#include "syscall_names.h"

struct syscall {
    char name[MAX_SYSCALL_NAME];
    uint8_t effect, traits;
    uint32_t request_mask;
    uint8_t places[ROLES]; /* one more than the argument that has the role, or zero */
    struct syscall_output {
        uint8_t argument, extent; /* the list ends where the extent is zero */
        uint16_t unit, first_request, request_count;
    } outputs[MAX_OUTPUTS];
};

#pragma GCC visibility push(hidden)
extern const struct syscall syscall_table[SYSCALLS + 1];
extern const uint32_t syscall_requests[];
#pragma GCC visibility pop

/* How a private view opens a file for O_PATH. No program asks for these flags itself. */
enum { IN_PLACE_OF_O_PATH = O_RDONLY | O_NONBLOCK | O_APPEND | O_DSYNC };

/* A call as it is made. */
struct call {
    uint64_t number, arguments[6];
};

/* Never NULL: a number that the table lacks has EFFECT_UNKNOWN and an empty name. */
static inline const struct syscall *describe_syscall(uint64_t number) {
    return &syscall_table[number < SYSCALLS ? number : SYSCALLS];
}

static inline enum syscall_effect effect_of(const struct call *call) {
    return describe_syscall(call->number)->effect;
}

/* Whether it answers ENOSYS wherever bento has to know all that a program does to its files. */
static inline bool is_withheld(uint64_t number) {
    uint8_t effect = describe_syscall(number)->effect;
    return effect == EFFECT_UNKNOWN || effect == EFFECT_REFUSED || effect == EFFECT_ASYNC;
}

/* Which argument has the role, or -1. */
static inline int place_of(uint64_t number, enum syscall_role role) {
    return describe_syscall(number)->places[role] - 1;
}

static inline bool has_argument(const struct call *call, enum syscall_role role) {
    return place_of(call->number, role) >= 0;
}

/* If the call has none: AT_FDCWD for a folder, the flags that creat implies, or else zero. */
static inline uint64_t argument(const struct call *call, enum syscall_role role) {
    int place = place_of(call->number, role);
    if (place >= 0)
        return call->arguments[place];
    if (role == ROLE_OPEN_FLAGS && call->number == SYS_creat)
        return O_CREAT | O_WRONLY | O_TRUNC;
    return role == ROLE_FOLDER || role == ROLE_FOLDER2 ? (uint64_t)AT_FDCWD : 0;
}

/* How ROLE_PATH is looked up: AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH. Open's flags are left out. */
static inline int lookup_flags(const struct call *call) {
    int given = argument(call, ROLE_AT_FLAGS);
    bool stops = describe_syscall(call->number)->traits & TRAIT_NOFOLLOW
                     ? !(given & AT_SYMLINK_FOLLOW)
                     : given & AT_SYMLINK_NOFOLLOW;
    return (stops ? AT_SYMLINK_NOFOLLOW : 0) | (given & AT_EMPTY_PATH);
}

#endif
