/* The caller's descriptors. One that was opened on the user's file follows it into the view. */
#include <linux/seccomp.h>
#include <search.h>
#include <sys/ioctl.h>

#include "view.h"

enum { INODE_BITS = 1 << 16, ADD_AND_ANSWER = 1 << 1, COMPARE_FILES = 0 };

/* By inode, so that few copies cost a descriptor, and a look through the caller's. */
static bool was_opened[INODE_BITS];

struct copy {
    dev_t device;
    ino_t inode;
    int descriptor;
};
static void *copies;

const char *descriptor_link(int descriptor) {
    static char path[48];
    int folder = descriptor == AT_FDCWD ? working_folder(caller.tid) : AT_FDCWD;
    if (folder != AT_FDCWD)
        return own_link(folder);
    if (descriptor != AT_FDCWD)
        snprintf(path, sizeof path, "/proc/%d/fd/%d", caller.tid, descriptor);
    else
        snprintf(path, sizeof path, "/proc/%d/cwd", caller.tid);
    return path;
}

int borrow_descriptor(int descriptor) {
    int process = for_this_call(syscall(SYS_pidfd_open, caller_pid(), 0));
    return for_this_call(syscall(SYS_pidfd_getfd, process, descriptor, 0));
}

long give_descriptor(uint64_t id, int file, bool close_on_exec) {
    if (file < 0)
        return -errno;
    struct seccomp_notif_addfd request = {id, ADD_AND_ANSWER, file, 0,
                                          close_on_exec ? O_CLOEXEC : 0};
    long result = or_error(ioctl(view.listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request));
    close(file);
    if (result == -EINVAL)
        refuse("cannot keep the command's writes private: that takes Linux 5.14");
    /* The kernel's name for a descriptor number that is over the limit. */
    return result >= 0 ? ANSWERED : result == -EBADF ? -EMFILE : result;
}

void note_open(const struct stat *file) { was_opened[file->st_ino % INODE_BITS] = true; }

static bool may_be_open(const struct stat *file) { return was_opened[file->st_ino % INODE_BITS]; }

static int by_original(const void *one, const void *other) {
    return memcmp(one, other, sizeof(dev_t) + sizeof(ino_t));
}

int find_copy(const struct stat *original) {
    struct copy **found =
        tfind(&(struct copy){original->st_dev, original->st_ino, 0}, &copies, by_original);
    return found ? (*found)->descriptor : -1;
}

static void free_copy(void *copy) {
    close(((struct copy *)copy)->descriptor);
    free(copy);
}

void forget_copies(void) {
    tdestroy(copies, free_copy);
    copies = NULL;
}

bool read_position(int descriptor, long long *position, unsigned *flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fdinfo/%d", caller.tid, descriptor);
    FILE *info = fopen(path, "r");
    bool found = info && fscanf(info, "pos: %lld flags: %o", position, flags) == 2;
    if (info)
        fclose(info);
    return found;
}

struct stale {
    const struct stat *original;
    size_t count;
    struct {
        int descriptor, replacement;
    } * all;
};

static void add_if_stale(int descriptor, void *context) {
    struct stale *stale = context;
    struct stat opened;
    if (stat(descriptor_link(descriptor), &opened) || !is_same_file(&opened, stale->original))
        return;
    stale->all = resize(stale->all, (stale->count + 1) * sizeof *stale->all);
    stale->all[stale->count].descriptor = descriptor;
    stale->all[stale->count++].replacement = -1;
}

static struct stale find_stale(const struct stat *original) {
    struct stale stale = {.original = original};
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d/fd", caller.tid);
    each_number(folder, add_if_stale, &stale);
    return stale;
}

bool is_open_in_caller(const struct stat *file) {
    struct stale stale = may_be_open(file) ? find_stale(file) : (struct stale){0};
    free(stale.all);
    return stale.count;
}

/* Descriptors that share a position go on sharing one. Those that bento's caller opened for
 * writing stay as they are. */
static void open_replacement(struct stale *stale, size_t index, int copy) {
    long long position;
    unsigned flags;
    int descriptor = stale->all[index].descriptor, *file = &stale->all[index].replacement;
    if (!read_position(descriptor, &position, &flags) || (flags & O_ACCMODE) != O_RDONLY)
        return;
    for (size_t i = 0; i < index && *file < 0; i++)
        if (!syscall(SYS_kcmp, caller.tid, caller.tid, COMPARE_FILES, descriptor,
                     stale->all[i].descriptor))
            *file = dup(stale->all[i].replacement);
    if (*file < 0 &&
        (*file = open(own_link(copy), flags & ~(O_PATH | O_NOATIME | O_NOFOLLOW))) >= 0)
        lseek(*file, position, SEEK_SET);
    fcntl(*file, F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
}

/* What the caller already has open for reading must show what it is about to change. */
static void point_at_copy(const struct stat *original, int copy) {
    struct stale stale = find_stale(original);
    for (size_t i = 0; i < stale.count; i++)
        open_replacement(&stale, i, copy);
    for (size_t i = 0; i < stale.count; i++) {
        int file = stale.all[i].replacement;
        struct seccomp_notif_addfd request = {caller.id, SECCOMP_ADDFD_FLAG_SETFD, file,
                                              stale.all[i].descriptor,
                                              fcntl(file, F_GETFD) ? O_CLOEXEC : 0};
        if (file >= 0 && ioctl(view.listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request) < 0 &&
            errno != ENOENT && errno != ESRCH)
            refuse("cannot give the command a private file: %s", strerror(errno));
        close(file);
    }
    free(stale.all);
}

static void point_if_stale(int descriptor, void *unused) {
    struct stat opened;
    (void)unused;
    if (!stat(descriptor_link(descriptor), &opened) && find_copy(&opened) >= 0)
        point_at_copy(&opened, find_copy(&opened));
}

void catch_up_with_copies(void) {
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d/fd", caller.tid);
    if (copies)
        each_number(folder, point_if_stale, NULL);
}

void follow_copy(const struct stat *original, const struct place *copy) {
    bool is_folder = S_ISDIR(original->st_mode); /* which may be any process's working folder */
    if (!(is_folder || (S_ISREG(original->st_mode) && may_be_open(original))) ||
        find_copy(original) >= 0 || is_same_file(original, &copy->status))
        return;
    struct copy *record = resize(NULL, sizeof *record);
    *record = (struct copy){original->st_dev, original->st_ino,
                            open(handle_of(copy), O_PATH | O_CLOEXEC)};
    tsearch(record, &copies, by_original);
    if (may_be_open(original) && view.listener >= 0)
        point_at_copy(original, record->descriptor);
}

bool make_descriptor_private(int descriptor) {
    struct place place;
    struct stat opened;
    if (stat(descriptor_link(descriptor), &opened) || resolve_descriptor(descriptor, &place))
        return false;
    note_open(&opened);
    if (place.owner == USERS && S_ISREG(place.status.st_mode)) {
        refuse_if_locked(&place);
        make_private(&place, true);
    }
    if (!is_changeable(&place) || (opened.st_mode ^ place.status.st_mode) & S_IFMT)
        return false;
    if (!is_same_file(&opened, &place.status))
        point_at_copy(&opened, for_this_call(open(handle_of(&place), O_PATH)));
    return !stat(descriptor_link(descriptor), &opened) && is_same_file(&opened, &place.status);
}

void reopen_privately(int descriptor) {
    struct place place;
    char path[PATH_MAX] = {0};
    int flags = fcntl(descriptor, F_GETFL);
    if (fstat(descriptor, &place.status) ||
        !(S_ISREG(place.status.st_mode) || S_ISDIR(place.status.st_mode)))
        return;
    note_open(&place.status);
    meet_caller(0, getpid(), &(struct call){0});
    if ((flags & O_ACCMODE) != O_RDONLY &&
        readlink(own_link(descriptor), path, sizeof path - 1) > 0 &&
        !resolve_name(AT_FDCWD, path, 0, &place) && S_ISREG(place.status.st_mode)) {
        make_private(&place, true);
        int file = for_this_call(open(handle_of(&place), flags & ~O_NOFOLLOW));
        if (file < 0)
            refuse("cannot open the private copy of %s: %s", path, strerror(errno));
        lseek(file, lseek(descriptor, 0, SEEK_CUR), SEEK_SET);
        dup2(file, descriptor);
    }
    leave_caller();
}
