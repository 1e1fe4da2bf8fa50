/* Reading and changing what is known about a file, apart from its data. */
#include <sys/statfs.h>
#include <sys/time.h>
#include <sys/xattr.h>
#include <utime.h>

#include "view.h"

static char value[XATTR_SIZE_MAX];

/* Returns 0 if the supervisor has to do the reading, and the call's answer otherwise. */
static long find_to_read(int folder, uint64_t address, int flags, struct place *place) {
    int error = resolve(folder, address, flags, place);
    if (error || place->owner == ABSENT)
        return error ? error : -ENOENT;
    return place->kernel_agrees ? RUN_IN_KERNEL : 0;
}

/* For the calls that have no form with a folder's descriptor. */
static const char *whole_path(const struct place *place) {
    static char path[2 * PATH_MAX];
    if (place->owner != PRIVATE)
        return name_of(place);
    snprintf(path, sizeof path, "/proc/self/fd/%d%s", view.files, place->path);
    return path;
}

long handle_stat(void) {
    const uint64_t *arguments = caller.arguments;
    int number = caller.number;
    bool is_at = number == SYS_newfstatat || number == SYS_statx;
    int flags = number == SYS_lstat ? AT_SYMLINK_NOFOLLOW
                : is_at             ? arguments[number == SYS_statx ? 2 : 3]
                                    : 0;
    struct place place;
    long answer =
        find_to_read(is_at ? (int)arguments[0] : AT_FDCWD, arguments[is_at], flags, &place);
    if (answer || !place.status.st_mode)
        return answer ? answer : -ENOENT;
    if (number != SYS_statx)
        return write_memory(arguments[1 + is_at], &place.status, sizeof place.status);
    struct statx status;
    if (statx(AT(&place), flags, arguments[3], &status))
        return -errno;
    return write_memory(arguments[4], &status, sizeof status);
}

long handle_access(void) {
    const uint64_t *arguments = caller.arguments;
    int folder = caller.number == SYS_access ? AT_FDCWD : (int)*arguments++;
    int flags = caller.number == SYS_faccessat2 ? arguments[2] : 0;
    struct place place;
    long answer = find_to_read(folder, arguments[0], flags, &place);
    return answer ? answer : check_access(&place, arguments[1]);
}

long handle_readlink(void) {
    const uint64_t *arguments = caller.arguments;
    int folder = caller.number == SYS_readlink ? AT_FDCWD : (int)*arguments++;
    int room = arguments[2];
    struct place place;
    char target[PATH_MAX] = {0};
    long answer = find_to_read(folder, arguments[0], AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH, &place);
    if (answer && (answer != RUN_IN_KERNEL || place.owner != SYSTEM))
        return answer;
    if (readlinkat(AT(&place), target, sizeof target - 1) < 0)
        return answer ? answer : -errno;
    /* The tracer needs the private path, and the command its usual one. */
    const char *shown = caller.pid == view.tracer ? NULL : behind_private(target);
    if (answer && !shown)
        return answer;
    shown = shown ? shown : target;
    long size = (long)strlen(shown) < room ? (long)strlen(shown) : room;
    return room <= 0 ? -EINVAL : write_memory(arguments[1], shown, size) ? -EFAULT : size;
}

long handle_statfs(void) {
    struct place place, parent;
    struct statfs status;
    long answer = find_to_read(AT_FDCWD, caller.arguments[0], 0, &place);
    if (answer)
        return answer;
    /* The answer is that of the file system which the file would have been on. */
    for (; place.owner != SYSTEM && !place.covers_users; place = parent)
        parent_place(&place, &parent);
    if (statfs(*place.path ? place.path : "/", &status))
        return -errno;
    return write_memory(caller.arguments[1], &status, sizeof status);
}

long handle_read_xattr(void) {
    const uint64_t *arguments = caller.arguments;
    int number = caller.number;
    bool is_list = number == SYS_listxattr || number == SYS_llistxattr;
    bool follows = number == SYS_getxattr || number == SYS_listxattr;
    struct place place;
    char name[PATH_MAX];
    long size = find_to_read(AT_FDCWD, arguments[0], follows ? 0 : AT_SYMLINK_NOFOLLOW, &place);
    if (size || (!is_list && (size = read_name(*++arguments, name))))
        return size;
    size_t room = arguments[2] < sizeof value ? arguments[2] : sizeof value;
    size = or_error(is_list ? llistxattr(whole_path(&place), value, room)
                            : lgetxattr(whole_path(&place), name, value, room));
    return size > 0 && room && write_memory(arguments[1], value, size) ? -EFAULT : size;
}

long handle_watch(void) {
    struct place place;
    long answer = find_to_read(AT_FDCWD, caller.arguments[1], 0, &place);
    if (!answer && place.owner == PRIVATE)
        refuse("the command watches %s with inotify, which the private view cannot do", place.path);
    return answer ? answer : RUN_IN_KERNEL;
}

static long change_times(const struct place *place, uint64_t address) {
    struct timespec times[2] = {{0}};
    struct timeval coarse[2];
    struct utimbuf seconds;
    if (address && caller.number == SYS_utime) {
        if (read_memory(address, &seconds, sizeof seconds))
            return -EFAULT;
        times[0].tv_sec = seconds.actime;
        times[1].tv_sec = seconds.modtime;
    } else if (address && caller.number != SYS_utimensat) {
        if (read_memory(address, coarse, sizeof coarse))
            return -EFAULT;
        TIMEVAL_TO_TIMESPEC(&coarse[0], &times[0]);
        TIMEVAL_TO_TIMESPEC(&coarse[1], &times[1]);
    } else if (address && read_memory(address, times, sizeof times)) {
        return -EFAULT;
    }
    act_as_caller(true);
    return or_error(utimensat(AT(place), address ? times : NULL, AT_SYMLINK_NOFOLLOW));
}

static long change_xattr(const struct place *place, const uint64_t *rest) {
    char name[PATH_MAX];
    bool removes = caller.number == SYS_removexattr || caller.number == SYS_lremovexattr;
    int error = read_name(rest[0], name);
    if (!error && !removes)
        error = rest[2] > sizeof value ? -E2BIG : read_memory(rest[1], value, rest[2]);
    if (error)
        return error;
    return or_error(removes ? lremovexattr(whole_path(place), name)
                            : lsetxattr(whole_path(place), name, value, rest[2], rest[3]));
}

/* `rest` are the arguments after the path. It may return while acting as the caller. */
static long change(const struct place *place, const uint64_t *rest) {
    switch (caller.number) {
    case SYS_chown:
    case SYS_lchown:
    case SYS_fchownat:
        act_as_caller(true);
        return or_error(fchownat(AT(place), rest[0], rest[1], AT_SYMLINK_NOFOLLOW));
    case SYS_utime:
    case SYS_utimes:
    case SYS_futimesat:
    case SYS_utimensat:
        return change_times(place, rest[0]);
    case SYS_setxattr:
    case SYS_lsetxattr:
    case SYS_removexattr:
    case SYS_lremovexattr:
        return change_xattr(place, rest);
    }
    if (S_ISLNK(place->status.st_mode))
        return -EOPNOTSUPP;
    act_as_caller(true);
    return or_error(fchmodat(AT(place), rest[0], 0));
}

long handle_change(void) {
    enum { FCHMODAT2 = 452 };
    const uint64_t *arguments = caller.arguments;
    int number = caller.number, folder = AT_FDCWD, flags = 0;
    if (number == SYS_lchown || number == SYS_lsetxattr || number == SYS_lremovexattr)
        flags = AT_SYMLINK_NOFOLLOW;
    if (number == SYS_fchownat || number == SYS_utimensat || number == FCHMODAT2)
        flags = arguments[number == SYS_fchownat ? 4 : 3];
    if (number == SYS_fchmodat || number == SYS_futimesat || number == SYS_fchownat ||
        number == SYS_utimensat || number == FCHMODAT2)
        folder = *arguments++;
    if (!arguments[0] && folder != AT_FDCWD)
        return handle_change_by_descriptor();
    struct place place;
    int error = resolve(folder, arguments[0], flags, &place);
    if (error || place.owner == ABSENT)
        return error ? error : -ENOENT;
    if (place.owner == SYSTEM && place.kernel_agrees)
        return RUN_IN_KERNEL;
    /* A user's folder or device keeps its attributes, since a copy could not stand for it. */
    if (place.owner == USERS && !S_ISREG(place.status.st_mode) && !S_ISLNK(place.status.st_mode))
        return 0;
    refuse_if_locked(&place);
    make_private(&place, true);
    long result = change(&place, arguments + 1);
    act_as_caller(false);
    return result;
}

long handle_change_by_descriptor(void) {
    return make_descriptor_private(caller.arguments[0]) ? RUN_IN_KERNEL : 0;
}
