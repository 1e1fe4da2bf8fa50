/* bento-view runs a command in a private view of the file system. It is the command's parent, and
 * answers the command's path system calls through seccomp user notification.
 *
 * A view is a folder, which several of these supervisors may use at once:
 *   files/PATH    what the view holds at PATH, in place of the user's entry
 *   hidden/PATH   a regular file here hides the user's PATH, and all that is under it
 *   links/        the copy of each user's file that has several names, by device and inode
 *   stopped       why a command was stopped, for bento/running/launch/view.py
 * Folders in files/ that stand for a user's folder only hold entries: the user's gives the mode. */
#ifndef BENTO_VIEW_H
#define BENTO_VIEW_H

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* main.c */

enum pin { PIN_RANDOM = 1, PIN_TIME = 2, PIN_PID = 4 };

extern struct view {
    int folder, files, hidden, links, listener;
    char files_path[PATH_MAX];
    const char *writable[8];
    pid_t tracer; /* is in the view, but has nothing pinned */
    unsigned pins;
    int64_t real_time, monotonic_time; /* where the pinned clocks start, in nanoseconds */
} view;

/* Both kill the command, before the call that is being answered has any effect. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void abandon_pin(const char *name);
void *resize(void *block, size_t size);
/* Calls `visit` for each child of `parent`. */
void each_child(pid_t parent, void (*visit)(pid_t child));
pid_t parent_of(pid_t pid);

/* filter.c: a handler returns the call's result, minus an error number, or one of these. */

#define RUN_IN_KERNEL LONG_MIN
#define ANSWERED (LONG_MIN + 1)

/* Returns the listener, or -1. */
int install_filter(void);
void answer_one_call(void);
void send_answer(uint64_t id, long result);
static inline long or_error(long result) { return result < 0 ? -errno : result; }

/* caller.c: the thread whose call is being answered. */

/* Only a process that needs one has a record. */
struct process {
    struct process *next;
    pid_t pid, pinned_pid;
    char *folder; /* its working folder, where the kernel has another */
    int memory;   /* opened while that was still allowed, or -1 */
    struct listing *listings;
};

enum { MAX_GROUPS = 1024 };

extern struct caller {
    uint64_t id, arguments[6];
    int number, memory;
    pid_t tid, pid;
    mode_t umask;
    uid_t uid;
    gid_t gid, groups[MAX_GROUPS];
    size_t group_count;
    bool is_other_user;
} caller;

/* False if the thread is gone. */
bool meet_caller(void);
void leave_caller(void);
struct process *find_process(pid_t pid);
struct process *record_process(pid_t pid);
/* These return 0 or -EFAULT. */
int read_memory(uint64_t address, void *bytes, size_t size);
int write_memory(uint64_t address, const void *bytes, size_t size);
int read_name(uint64_t address, char name[PATH_MAX]);
/* The path under /proc of one of the caller's descriptors. Valid until the next call. */
const char *descriptor_link(int descriptor);
/* Closes `file`, and makes it the result of the call `id`. */
long give_descriptor(uint64_t id, int file, bool close_on_exec);
void replace_descriptor(int descriptor, int file, bool close_on_exec);
/* Switches to the caller's rights for file access, or back. Keeps errno. */
void act_as_caller(bool as_caller);
long handle_change_of_user(void), handle_exit(void);

/* resolve.c */

enum owner {
    ABSENT,  /* but the folder that would hold it exists */
    USERS,   /* must not be changed */
    PRIVATE, /* lies in files/ */
    SYSTEM,  /* /proc, /sys, /dev/mqueue, or something open with no name: used as it is */
};

struct place {
    char path[PATH_MAX]; /* absolute, as the command sees it, with no link in it; "" is the root */
    enum owner owner;
    struct stat status;
    bool covers_users;   /* a user's entry is there, perhaps under a private one */
    bool has_private;    /* files/ has an entry for it */
    bool kernel_agrees;  /* the kernel, given the same name, would come to the same entry */
    bool must_be_folder; /* the name ended in a slash */
    bool ends_in_dots;
};

/* `flags` may hold AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH. Returns 0 or minus an error number. */
int resolve(int folder, uint64_t address, int flags, struct place *place);
int resolve_name(int folder, const char *name, int flags, struct place *place);
/* Fills in the rest from `path`. */
int look_up(struct place *place);
void parent_place(const struct place *place, struct place *parent);
/* Where to find the entry, as the first two arguments of an *at call. */
#define AT(place) folder_of(place), name_of(place)
int folder_of(const struct place *place);
const char *name_of(const struct place *place);
static inline const char *relative(const char *path) { return *path ? path + 1 : "."; }
/* The path as the command knows it, if `path` is in files/. Otherwise NULL. */
const char *behind_private(const char *path);
/* Whether the caller may access it so: 0 or minus an error number. */
int check_access(const struct place *place, int mode);
int join(char path[PATH_MAX], const char *name);

/* layer.c: changing the view. */

void make_parents(int root, const char *path);
/* Makes a user's entry private, with all that is under it if it is a folder. */
void make_private(struct place *place, bool with_data);
void refuse_if_locked(const struct place *place);
void hide(const char *path);
/* Checks that the caller may add or remove this entry, and prepares its folder in files/. */
int prepare_entry(const struct place *place);

/* folders.c */

struct listing {
    struct listing *next;
    int descriptor;
    ino_t inode;
    size_t count, position;
    struct entry {
        char *name;
        ino_t inode;
        unsigned char type;
    } * entries;
};

struct listing *list_folder(const struct place *folder);
void free_listings(struct listing *listing);
void forget_closed_listings(void);
/* The working folder of the caller, where the kernel has another. Otherwise NULL. */
const char *working_folder(void);
void pass_on_working_folder(void);
long handle_chdir(void), handle_getcwd(void), handle_getdents(void), handle_rewind(void);

/* opening.c */

/* Gives this process a private file in place of one that it was started with. */
void reopen_privately(int descriptor);
/* Points one of the caller's descriptors at a private copy. False if there can be none. */
bool make_descriptor_private(int descriptor);
long handle_open(void), handle_truncate(void), handle_mmap(void), handle_flock(void),
    handle_exec(void);

/* entries.c */

long handle_create(void), handle_remove(void), handle_rename(void), handle_link(void);

/* attributes.c */

long handle_stat(void), handle_access(void), handle_readlink(void), handle_statfs(void),
    handle_read_xattr(void), handle_watch(void), handle_change(void),
    handle_change_by_descriptor(void);

/* sockets.c */

long handle_socket(void), handle_bind(void), handle_connect(void);

/* pins.c: process ids from here on are never real. */

enum { FIRST_PINNED_PID = 1 << 22 };

/* An endless stream that is the same in each run, for /dev/urandom. */
int open_pinned_randomness(void);
bool is_pinned(enum pin pin);
long handle_program_start(void), handle_getrandom(void), handle_getpid(void),
    handle_use_of_pid(void), handle_clock(void), handle_wait(void), handle_timer(void);

#endif
