/* Landlock: the kernel refuses any change of contents or names outside the view, whatever the
 * handlers have missed. It does not guard attributes, which are the filter's to refuse. */
#include <sys/prctl.h>
#include <sys/sysmacros.h>

#include "view.h"

/* From linux/landlock.h, which some systems lack. */
enum {
    ASK_VERSION = 1,
    PATH_BENEATH = 1,
    WRITE_FILE = 1 << 1,
    CHANGE_FOLDER = 0x3ff0, /* every right to remove, make or move an entry */
    TRUNCATE = 1 << 14,
    /* The first version lets nothing move between two folders. */
    FIRST_USABLE_VERSION = 2,
    FIRST_WITH_TRUNCATE = 3,
};

struct __attribute__((packed)) path_beneath {
    uint64_t rights;
    int32_t descriptor;
};

struct ruleset {
    int descriptor;
    uint64_t rights;
};

static const char *const DEVICES[] = {"/dev/null",    "/dev/zero", "/dev/full", "/dev/random",
                                      "/dev/urandom", "/dev/tty",  "/dev/ptmx", "/dev/pts",
                                      "/dev/console", "/dev/kmsg"};

/* The numbers are fixed by the kernel's devices.txt, so this needs no /sys. */
bool is_harmless(const struct stat *device) {
    enum { MEMORY = 1, TERMINAL = 4, OTHER_TERMINAL = 5, FIRST_PSEUDO = 136, LAST_PSEUDO = 143 };
    const unsigned harmless_memory = 1 << 3 | 1 << 5 | 1 << 7 | 1 << 8 | 1 << 9 | 1 << 11;
    unsigned kind = major(device->st_rdev), number = minor(device->st_rdev);
    if (!S_ISCHR(device->st_mode))
        return false;
    if (kind == MEMORY)
        return number < 32 && harmless_memory >> number & 1;
    return kind == TERMINAL || kind == OTHER_TERMINAL ||
           (kind >= FIRST_PSEUDO && kind <= LAST_PSEUDO);
}

/* It fails for a pipe or a socket, which need no rule. */
static void allow(const struct ruleset *set, int descriptor, uint64_t rights) {
    struct path_beneath rule = {rights & set->rights, descriptor};
    syscall(SYS_landlock_add_rule, set->descriptor, PATH_BENEATH, &rule, 0);
}

static void allow_path(const struct ruleset *set, const char *path, uint64_t rights) {
    int file = open(path, O_PATH);
    allow(set, file, rights);
    close(file);
}

/* What is open for writing may be opened again, as /dev/stderr is. */
static void allow_if_writable(int descriptor, void *set) {
    if ((fcntl(descriptor, F_GETFL) & O_ACCMODE) != O_RDONLY)
        allow(set, descriptor, WRITE_FILE | TRUNCATE);
}

void confine(void) {
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    long version = syscall(SYS_landlock_create_ruleset, NULL, 0, ASK_VERSION);
    if (version < FIRST_USABLE_VERSION)
        return;
    struct ruleset set = {.rights = WRITE_FILE | CHANGE_FOLDER};
    set.rights |= version >= FIRST_WITH_TRUNCATE ? TRUNCATE : 0;
    set.descriptor = syscall(SYS_landlock_create_ruleset, &set.rights, sizeof set.rights, 0);
    for (size_t i = 0; i < view.store_count; i++)
        allow(&set, view.stores[i].folder, set.rights);
    for (size_t i = 0; i < view.writable_count; i++)
        allow_path(&set, view.writable[i], set.rights);
    for (size_t i = 0; i < COUNT(DEVICES); i++)
        allow_path(&set, DEVICES[i], WRITE_FILE);
    /* A rule cannot name processes yet to come, so handle_open keeps writers to /proc/PID. */
    allow_path(&set, "/proc", WRITE_FILE | TRUNCATE);
    each_number("/proc/self/fd", allow_if_writable, &set);
    if (syscall(SYS_landlock_restrict_self, set.descriptor, 0))
        refuse("cannot confine the command with Landlock: %s", strerror(errno));
    close(set.descriptor);
}
