/* bento-view runs a command in a private view of the file system. It is the command's parent, and
 * answers the command's path system calls through seccomp user notification. With no view, it only
 * sees to it that nothing outlives the command, or bento.
 *
 * A view is a folder, which several of these supervisors may use at once:
 *   files/PATH     what the view holds at PATH, in place of the user's entry
 *   hidden/PATH    a regular file here hides the user's PATH, and all that is under it
 *   links/KEY      by the user's device and inode: for a file with several names, a folder with a
 *                  link to its copy for each name that is not in files/ yet; for a folder, a mark
 *                  that the one in files/ gives its attributes. Otherwise that only holds entries.
 *   withheld-NAME  a command made this call, and got ENOSYS
 *   writes         if asked for, the log of writes.c
 * A store is such a folder. Further ones hold files/ and links/ for tmpfs and DAX mounts. */
#ifndef BENTO_VIEW_H
#define BENTO_VIEW_H

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "syscall_table.h"

#define SCRATCH_PREFIX "bento-scratch-" /* as in bento/support/scratch.py */
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* main.c */

enum pin { PIN_RANDOM = 1, PIN_TIME = 2, PIN_PID = 4 };

extern struct view {
    int folder, hidden, listener;
    int write_log; /* or zero */
    struct store {
        const char *mount; /* it holds the paths under this, unless a later store does */
        int folder, files, links;
        char *files_path;
    } * stores;
    size_t store_count, writable_count;
    const char **writable; /* bento's own folders, which the command changes in place */
    const char *unhandled; /* for tests: a call that is left without its handler */
    pid_t tracer;          /* is in the view, but has nothing pinned */
    pid_t repeater;
    unsigned pins;
    int64_t real_time, monotonic_time; /* where the pinned clocks start, in nanoseconds */
} view;

/* Both kill the command, before the call that is being answered has any effect. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void abandon_pin(const char *name);
void *resize(void *block, size_t size);
void start_thread(void *(*run)(void *), void *argument);

/* family.c */

/* Calls `visit` for each entry of a folder of /proc that is a number. */
void each_number(const char *folder, void (*visit)(int number, void *context), void *context);
void each_child(pid_t parent, void (*visit)(pid_t child));
pid_t parent_of(pid_t pid);
pid_t process_of(pid_t tid);
void kill_descendants(void);
/* Runs the program once for each message on `requests`, which holds further variables, and answers
 * with its wait status. Returns only if it cannot, with errno set. */
void repeat(int requests, const char *program, char **arguments, char **environment);

/* confine.c */

/* From here on, the kernel lets this thread and its children change only the view. */
void confine(void);
bool is_harmless(const struct stat *device);

/* filter.c: a handler returns the call's result, minus an error number, or one of these. */

#define RUN_IN_KERNEL LONG_MIN
#define ANSWERED (LONG_MIN + 1)
/* As a fourth argument, this takes a sendmsg past the filter: it hands over the listener. */
#define UNFILTERED 0x62656e74

/* Chooses the handlers, once the options are known. */
void prepare_filter(void);
/* Returns the listener, or -1. */
int install_filter(void);
void answer_one_call(void);
void send_answer(uint64_t id, long result);
bool is_handled(uint64_t number);
static inline long or_error(long result) { return result < 0 ? -errno : result; }

/* signals.c */

long handle_sigaction(void), handle_ptrace(void);
void resume_tracee(pid_t tid, int status);

/* caller.c: the thread whose call is being answered. */

/* Only a process that needs one has a record. */
struct process {
    struct process *next;
    pid_t pid, pinned_pid;
    int folder;      /* its working folder; AT_FDCWD if the kernel's is right; -1 if its parent's */
    int memory;      /* opened while that was still allowed, or -1 */
    bool has_forked; /* since its children last got its working folder */
    struct listing *listings;
};

extern struct caller {
    uint64_t id;
    struct call call;
    pid_t tid;
    uid_t uid;
    bool is_other_user;
} caller;

#define ARGUMENT(role) argument(&caller.call, ROLE_##role)
#define HAS_ARGUMENT(role) has_argument(&caller.call, ROLE_##role)

void meet_caller(uint64_t id, pid_t tid, const struct call *call);
void leave_caller(void);
pid_t caller_pid(void);
mode_t caller_umask(void);
/* Returns `file`, and closes it once the call is answered. */
int for_this_call(int file);
struct process *find_process(pid_t pid);
struct process *record_process(pid_t pid);
/* These return 0 or -EFAULT. */
int read_memory(uint64_t address, void *bytes, size_t size);
int write_memory(uint64_t address, const void *bytes, size_t size);
int read_name(uint64_t address, char name[PATH_MAX]);
/* Switches to the caller's rights for file access, or back. Keeps errno. */
void act_as_caller(bool as_caller);
long handle_change_of_user(void), handle_fork(void), handle_exit(void);

/* places.c */

enum owner {
    ABSENT,  /* but the folder that would hold it exists */
    USERS,   /* must not be changed */
    PRIVATE, /* lies in files/ */
    SYSTEM,  /* /proc, /sys, /dev/mqueue, a writable folder, or nameless: used as it is */
};

struct place {
    enum owner owner;
    struct stat status;
    bool covers_users;       /* a user's entry is there, perhaps under a private one */
    bool has_private;        /* files/ has an entry for it */
    bool has_marks;          /* hidden/ has one for it, or hides it */
    bool has_own_attributes; /* a user's folder, whose attributes are those of the one in files/ */
    bool is_nameless;        /* `path` is a link under /proc; if ABSENT, to a removed folder */
    bool kernel_agrees;      /* the kernel, given the same name, would come to the same entry */
    bool must_be_folder;     /* the name ended in a slash */
    int final_dots;          /* 1 if the name ended in ".", and 2 if in ".." */
    char path[PATH_MAX]; /* absolute, as the command sees it, with no link in it; "" is the root */
};

/* What follows `folder` in `path`, or NULL. */
const char *under(const char *path, const char *folder);
/* The path as the command knows it, if `path` is in files/. Otherwise NULL. */
const char *behind_private(const char *path);
const struct store *store_of(const char *path);
/* Opens `path` beneath `root`, through no link. */
int open_beneath(int root, const char *path, int flags, mode_t mode);
/* The folder that holds `path` beneath `root`, made if need be, for this call. */
int folder_beneath(int root, const char *path);
const char *last_name(const char *path);
/* A path's entry in files/, as the first two arguments of an *at call. */
#define AT(path) folder_beneath(store_of(path)->files, path), last_name(path)
/* A path for this call that leads to the entry itself, even if that is a symbolic link. */
const char *handle_of(const struct place *place);
const char *own_link(int descriptor);
const char *key_of(const struct stat *status);
static inline bool is_same_file(const struct stat *one, const struct stat *other) {
    return one->st_ino == other->st_ino && one->st_dev == other->st_dev;
}
/* Fills in the rest from `path`. Returns 0 or minus an error number. */
int look_up(struct place *place);
/* Does the same, if that is a user's folder with no link and nothing private on the way to it. */
bool look_up_plain_folder(struct place *place);
/* Moves from a folder to one of its entries. */
int descend(struct place *place, const char *name);
int ascend(struct place *place);
int check_access(const struct place *place, int mode);
/* The nearest entry of the user's: it is on the file system which the place would be on. */
void find_home(const struct place *place, struct place *home);
/* Whether the entry is the view's or bento's to change. */
bool is_changeable(const struct place *place);

/* resolve.c */

/* Flags beside AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH. */
enum { AS_ENTRY = 1 << 28, TO_CREATE = 1 << 29 };

/* These return 0 or minus an error number. */
int resolve_name(int folder, const char *name, int flags, struct place *place);
int resolve(int folder, uint64_t address, int flags, struct place *place);
int resolve_descriptor(int descriptor, struct place *place);
/* What the call acts on, by its path or its descriptor. It exists. */
int resolve_subject(struct place *place);
/* What stands in for a link under /proc/PID, or NULL if the kernel's is right. */
const char *true_link(const struct place *link);

/* descriptors.c */

/* A path under /proc for one of the caller's descriptors, or AT_FDCWD. */
const char *descriptor_link(int descriptor);
/* A copy of one of the caller's descriptors for this call, or -1. */
int borrow_descriptor(int descriptor);
bool read_position(int descriptor, long long *position, unsigned *flags);
/* Closes `file`, and makes it the result of the call `id`. */
long give_descriptor(uint64_t id, int file, bool close_on_exec);
/* Notes that a process may have this file of the user's open. */
void note_open(const struct stat *file);
bool is_open_in_caller(const struct stat *file);
/* From now on, descriptors of `original` stand for `copy`, wherever that moves. */
void follow_copy(const struct stat *original, const struct place *copy);
/* A descriptor of the copy, or -1. */
int find_copy(const struct stat *original);
/* Points the caller's descriptors at the copies that other processes have made. */
void catch_up_with_copies(void);
void forget_copies(void);
/* Points the caller's descriptors of this one's file at a private copy, if there can be one. */
bool make_descriptor_private(int descriptor);
/* Gives this process a private file in place of one that it was started with. */
void reopen_privately(int descriptor);

/* layer.c: changing the view. */

/* Makes a user's entry private, with all that is under it if it is a folder. */
void make_private(struct place *place, bool with_data);
/* For a folder, leaves its entries as they are. */
void make_attributes_private(struct place *place);
void refuse_if_locked(const struct place *place);
_Noreturn void refuse_for_room(const char *path);
void hide(const char *path);
/* Checks that the caller may add or remove this entry. */
int check_entry(const struct place *place);

/* folders.c */

struct listing {
    struct listing *next;
    int descriptor;
    struct stat opened;
    size_t count, position;
    struct listed {
        char *name;
        ino_t inode;
        unsigned char type;
    } * entries;
};

struct listing *list_folder(const struct place *folder);
void free_listings(struct listing *listing);
void forget_closed_listings(void);
/* A descriptor of a thread's working folder, where the kernel has another. Else AT_FDCWD. */
int working_folder(pid_t tid);
void set_working_folder(const struct place *folder);
void pass_on_working_folder(void);
long handle_chdir(void), handle_getcwd(void), handle_getdents(void), handle_rewind(void);

/* opening.c */

/* Starts the one thread that is not confined. It opens nothing but FIFOs and harmless devices. */
void serve_streams(void);
long handle_open(void), handle_truncate(void), handle_allocate(void), handle_mmap(void),
    handle_flock(void), handle_exec(void);

/* writes.c */

bool changes_bytes(int number);
void log_write(void);
void log_truncation(const struct place *file, uint64_t length);

/* entries.c */

long handle_create(void), handle_remove(void), handle_rename(void), handle_link(void);

/* attributes.c */

long handle_stat(void), handle_access(void), handle_readlink(void), handle_statfs(void),
    handle_read_xattr(void), handle_watch(void), handle_change(void), handle_ioctl(void);

/* sockets.c */

long handle_socket(void), handle_bind(void), handle_connect(void), handle_send(void),
    handle_socket_name(void);

/* pins.c: process ids from here on are never real. */

enum { FIRST_PINNED_PID = 1 << 22 };

/* An endless stream that is the same in each run, for /dev/urandom. */
int open_pinned_randomness(void);
bool is_pinned(enum pin pin);
long handle_program_start(void), handle_getrandom(void), handle_getpid(void),
    handle_use_of_pid(void), handle_clock(void), handle_wait(void), handle_timer(void);

#endif
