/* Reading and changing what is known about a file, apart from its data. */
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/statfs.h>
#include <sys/time.h>
#include <sys/xattr.h>
#include <utime.h>

#include "view.h"

static char value[XATTR_SIZE_MAX];

/* Returns 0 if the supervisor has to do the reading, and the call's answer otherwise. */
static long find_to_read(struct place *place) {
    int error = resolve_subject(place);
    return error ? error : place->kernel_agrees ? RUN_IN_KERNEL : 0;
}

long handle_stat(void) {
    struct place place;
    struct statx status;
    char first = 0;
    /* This is how libc asks about a descriptor. */
    if (ARGUMENT(AT_FLAGS) & AT_EMPTY_PATH && (int)ARGUMENT(FOLDER) != AT_FDCWD &&
        (!ARGUMENT(PATH) || read_memory(ARGUMENT(PATH), &first, 1) || !first))
        return RUN_IN_KERNEL;
    long answer = find_to_read(&place);
    if (answer)
        return answer;
    if (caller.call.number != SYS_statx)
        return write_memory(ARGUMENT(DATA), &place.status, sizeof place.status);
    if (statx(AT_FDCWD, handle_of(&place), 0, ARGUMENT(MODE), &status))
        return -errno;
    return write_memory(ARGUMENT(DATA), &status, sizeof status);
}

long handle_access(void) {
    struct place place;
    long answer = find_to_read(&place);
    return answer ? answer : check_access(&place, ARGUMENT(MODE));
}

long handle_readlink(void) {
    int room = ARGUMENT(SIZE);
    struct place place;
    char target[PATH_MAX] = {0};
    long answer = room <= 0 ? -EINVAL : find_to_read(&place);
    if (answer && (answer != RUN_IN_KERNEL || place.owner != SYSTEM))
        return answer;
    if (!S_ISLNK(place.status.st_mode))
        return answer ? answer : -EINVAL;
    const char *other = true_link(&place);
    int link =
        for_this_call(other ? open(other, O_PATH | O_NOFOLLOW) : open(handle_of(&place), O_PATH));
    if (readlinkat(link, "", target, sizeof target - 1) < 0)
        return answer ? answer : -errno;
    /* The tracer needs the private path, and the command its usual one. */
    const char *shown = caller.tid == view.tracer ? NULL : behind_private(target);
    if (answer && !shown && !other)
        return answer;
    shown = shown ? shown : target;
    long size = (long)strlen(shown) < room ? (long)strlen(shown) : room;
    return write_memory(ARGUMENT(DATA), shown, size) ? -EFAULT : size;
}

/* The answer is that of the file system which the file would have been on. */
long handle_statfs(void) {
    struct place place;
    struct statfs status;
    if (!HAS_ARGUMENT(PATH) && access(descriptor_link(ARGUMENT(FD)), F_OK))
        return RUN_IN_KERNEL;
    long answer = find_to_read(&place);
    if (answer)
        return answer;
    find_home(&place, &place);
    if (statfs(handle_of(&place), &status))
        return -errno;
    return write_memory(caller.call.arguments[1], &status, sizeof status);
}

long handle_read_xattr(void) {
    struct place place;
    char name[PATH_MAX];
    long size = find_to_read(&place);
    if (size || (HAS_ARGUMENT(NAME) && (size = read_name(ARGUMENT(NAME), name))))
        return size;
    size_t room = ARGUMENT(SIZE) < sizeof value ? ARGUMENT(SIZE) : sizeof value;
    size = or_error(HAS_ARGUMENT(NAME) ? getxattr(handle_of(&place), name, value, room)
                                       : listxattr(handle_of(&place), value, room));
    return size > 0 && room && write_memory(ARGUMENT(DATA), value, size) ? -EFAULT : size;
}

long handle_watch(void) {
    struct place place;
    long answer = ARGUMENT(PATH) ? find_to_read(&place) : RUN_IN_KERNEL;
    if (answer || place.owner != PRIVATE)
        return answer ? answer : RUN_IN_KERNEL;
    if (effect_of(&caller.call) == EFFECT_HANDLE)
        return -EOPNOTSUPP;
    refuse("the command watches %s with %s, which the private view cannot do", place.path,
           caller.call.number == SYS_inotify_add_watch ? "inotify" : "fanotify");
}

static int read_times(uint64_t address, struct timespec times[2]) {
    struct timeval coarse[2] = {{0}};
    struct utimbuf seconds = {0};
    if (caller.call.number == SYS_utimensat)
        return read_memory(address, times, 2 * sizeof *times);
    int error = caller.call.number == SYS_utime ? read_memory(address, &seconds, sizeof seconds)
                                                : read_memory(address, coarse, sizeof coarse);
    times[0] = (struct timespec){seconds.actime + coarse[0].tv_sec, coarse[0].tv_usec * 1000};
    times[1] = (struct timespec){seconds.modtime + coarse[1].tv_sec, coarse[1].tv_usec * 1000};
    return error;
}

static long change(const struct place *place) {
    enum syscall_effect effect = effect_of(&caller.call);
    char name[PATH_MAX];
    struct timespec times[2];
    uint64_t data = ARGUMENT(DATA), size = ARGUMENT(SIZE);
    int error = HAS_ARGUMENT(NAME) ? read_name(ARGUMENT(NAME), name) : 0;
    if (!error && effect == EFFECT_SETXATTR)
        error = size > sizeof value ? -E2BIG : read_memory(data, value, size);
    if (effect == EFFECT_UTIME && data)
        error = read_times(data, times);
    if (error || (effect == EFFECT_CHMOD && S_ISLNK(place->status.st_mode)))
        return error ? error : -EOPNOTSUPP;
    const char *path = handle_of(place);
    act_as_caller(true);
    long result = effect == EFFECT_CHMOD      ? chmod(path, ARGUMENT(MODE))
                  : effect == EFFECT_CHOWN    ? chown(path, ARGUMENT(USER), ARGUMENT(GROUP))
                  : effect == EFFECT_UTIME    ? utimensat(AT_FDCWD, path, data ? times : NULL, 0)
                  : effect == EFFECT_SETXATTR ? setxattr(path, name, value, size, ARGUMENT(FLAGS))
                                              : removexattr(path, name);
    act_as_caller(false);
    return or_error(result);
}

/* The supervisor makes every such change itself, and only to what is the view's. */
long handle_change(void) {
    struct place place;
    int error = resolve_subject(&place);
    if (error)
        return error;
    mode_t kind = place.status.st_mode;
    bool changes_mode = effect_of(&caller.call) == EFFECT_CHMOD;
    if (changes_mode && caller.uid && caller.uid != place.status.st_uid)
        return -EPERM;
    refuse_if_locked(&place);
    /* No entry could be copied into such a folder later. */
    if (S_ISDIR(kind) && changes_mode && ~ARGUMENT(MODE) & S_IRWXU)
        make_private(&place, true);
    else if (S_ISREG(kind) || S_ISLNK(kind) || (S_ISDIR(kind) && *place.path && !(~kind & S_IRWXU)))
        make_attributes_private(&place);
    else if (S_ISDIR(kind) && changes_mode && *place.path)
        make_private(&place, true);
    if (!HAS_ARGUMENT(PATH))
        make_descriptor_private(ARGUMENT(FD));
    /* A user's device or socket keeps its attributes, since a copy could not stand for it. */
    return is_changeable(&place) ? change(&place) : 0;
}

static bool is_among(unsigned request, const unsigned *requests) {
    while (*requests && *requests != request)
        requests++;
    return *requests;
}

/* A file system takes many of its own on a read-only descriptor, and some change all of it. */
long handle_ioctl(void) {
    static const unsigned reading[] = {
        FS_IOC_GETFLAGS, FS_IOC_GETVERSION, FS_IOC_FSGETXATTR, FS_IOC_FIEMAP, FIGETBSZ,
        FIBMAP,          BLKGETSIZE,        BLKGETSIZE64,      BLKSSZGET,     BLKPBSZGET,
        BLKBSZGET,       BLKIOMIN,          BLKIOOPT,          BLKROGET,      0};
    static const unsigned changing_one_file[] = {
        FS_IOC_SETFLAGS, FS_IOC_SETVERSION, FS_IOC_FSSETXATTR, FICLONE, FICLONERANGE, 0};
    struct stat opened;
    struct place place;
    int descriptor = ARGUMENT(FD);
    if (descriptor < 0 || is_among(ARGUMENT(REQUEST), reading))
        return RUN_IN_KERNEL;
    if (stat(descriptor_link(descriptor), &opened))
        return errno == ENOENT ? -EBADF : -ENOTTY;
    bool is_stored = S_ISREG(opened.st_mode) || S_ISDIR(opened.st_mode) || S_ISBLK(opened.st_mode);
    if (!is_stored && (!S_ISCHR(opened.st_mode) || is_harmless(&opened)))
        return RUN_IN_KERNEL;
    if (is_stored && is_among(ARGUMENT(REQUEST), changing_one_file))
        return make_descriptor_private(descriptor) ? RUN_IN_KERNEL : -ENOTTY;
    /* Such as a userfaultfd, which newer kernels show as a regular file. */
    char target[2] = {0};
    bool is_kernels = (readlink(descriptor_link(descriptor), target, 1) > 0 && *target != '/') ||
                      (!resolve_descriptor(descriptor, &place) && !place.is_nameless &&
                       under(place.path, "/proc"));
    return is_kernels ? RUN_IN_KERNEL : -ENOTTY;
}
