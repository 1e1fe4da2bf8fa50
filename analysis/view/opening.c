/* Opening, mapping, locking and running files. */
#include <ctype.h>
#include <fnmatch.h>
#include <linux/fs.h>
#include <linux/openat2.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>

#include "view.h"

struct stream_open {
    uint64_t id;
    int handle, flags;
};
static int stream_requests[2];

/* A FIFO's open waits for its other end, whose open must be answered meanwhile. */
static void *open_stream(void *argument) {
    struct stream_open *call = argument;
    struct stat status;
    char link[32];
    sprintf(link, "/proc/self/fd/%d", call->handle);
    bool is_allowed =
        !fstat(call->handle, &status) && (S_ISFIFO(status.st_mode) || is_harmless(&status));
    errno = ENXIO;
    int file = is_allowed ? open(link, call->flags | O_NOCTTY) : -1;
    send_answer(call->id, give_descriptor(call->id, file, call->flags & O_CLOEXEC));
    close(call->handle);
    free(call);
    return NULL;
}

/* Landlock takes the user's FIFO for a file, though writing to one changes nothing. */
static void *take_stream_requests(void *unused) {
    for (struct stream_open *call; read(stream_requests[0], &call, sizeof call) > 0;)
        start_thread(open_stream, call);
    return unused;
}

void serve_streams(void) {
    if (pipe2(stream_requests, O_CLOEXEC))
        refuse("the private view cannot make a pipe: %s", strerror(errno));
    start_thread(take_stream_requests, NULL);
}

static long request_stream(const struct place *place, int flags) {
    struct stream_open *call = resize(NULL, sizeof *call);
    *call = (struct stream_open){caller.id, open(handle_of(place), O_PATH), flags};
    return write(stream_requests[1], &call, sizeof call) < 0 ? -errno : ANSWERED;
}

static int access_for(int flags) {
    int mode = flags & O_ACCMODE;
    return (mode != O_WRONLY ? R_OK : 0) | (mode != O_RDONLY || flags & O_TRUNC ? W_OK : 0);
}

static long open_as_caller(int folder, const char *name, int flags, mode_t mode, const char *path) {
    act_as_caller(true);
    int file = openat(folder, name, flags | O_NOCTTY, mode);
    act_as_caller(false);
    if (file < 0 && errno == ENOSPC)
        refuse_for_room(path);
    return give_descriptor(caller.id, file, flags & O_CLOEXEC);
}

/* A FIFO, or a harmless device that confine.c does not list, such as a serial line. */
static bool is_stream(const struct place *place) {
    enum { TERMINAL = 4 };
    return S_ISFIFO(place->status.st_mode) ||
           (is_harmless(&place->status) &&
            (major(place->status.st_rdev) == TERMINAL || !under(place->path, "/dev")));
}

static long open_existing(const struct place *place, int flags) {
    /* O_PATH cannot be handed over. For a link, this is what the C library's lchmod answers. */
    if (flags & O_PATH && S_ISLNK(place->status.st_mode))
        return -EOPNOTSUPP;
    if (flags & O_PATH)
        flags = (flags & (O_CLOEXEC | O_DIRECTORY)) | IN_PLACE_OF_O_PATH;
    flags &= ~(O_CREAT | O_NOFOLLOW);
    if (flags & O_TRUNC)
        log_truncation(place, 0);
    if (!is_stream(place))
        return open_as_caller(AT_FDCWD, handle_of(place), flags, 0, place->path);
    int error = check_access(place, access_for(flags));
    return error ? error : request_stream(place, flags);
}

static long open_new(const struct place *place, int flags, mode_t mode) {
    int error = check_entry(place);
    return error ? error
                 : open_as_caller(AT(place->path), flags | O_NOFOLLOW, mode & ~caller_umask(),
                                  place->path);
}

static long open_unnamed(struct place *folder, int flags, mode_t mode) {
    int error = folder->is_nameless ? -EPERM : check_access(folder, W_OK | X_OK);
    if (error)
        return error;
    mkdirat(AT(folder->path), 0777);
    return open_as_caller(AT(folder->path), flags, mode & ~caller_umask(), folder->path);
}

static bool is_randomness(const struct stat *device) {
    return S_ISCHR(device->st_mode) &&
           (device->st_rdev == makedev(1, 8) || device->st_rdev == makedev(1, 9));
}

static long open_users(struct place *place, int flags) {
    int error;
    bool writes = access_for(flags) & W_OK;
    if (!writes && is_randomness(&place->status) && is_pinned(PIN_RANDOM))
        return give_descriptor(caller.id, open_pinned_randomness(), flags & O_CLOEXEC);
    if (writes && S_ISREG(place->status.st_mode)) {
        if ((error = check_access(place, access_for(flags))))
            return error;
        refuse_if_locked(place);
        make_private(place, !(flags & O_TRUNC));
    }
    note_open(&place->status);
    bool is_kernels = place->kernel_agrees && !(writes && is_stream(place));
    return is_kernels ? RUN_IN_KERNEL : open_existing(place, flags);
}

/* Of the kernel's own files, only a process's may be written. */
static long open_system(const struct place *place, int flags, mode_t mode) {
    const char *rest = under(place->path, "/proc");
    if (access_for(flags) & W_OK && !place->is_nameless &&
        (under(place->path, "/sys") || (rest && *rest && !isdigit(rest[1]))))
        return -EACCES;
    if (flags & O_TRUNC)
        log_truncation(place, 0);
    if (place->kernel_agrees)
        return RUN_IN_KERNEL;
    return place->status.st_mode ? open_existing(place, flags)
                                 : open_as_caller(AT_FDCWD, place->path, flags | O_NOFOLLOW,
                                                  mode & ~caller_umask(), place->path);
}

static int check_kind(const struct place *place, int flags) {
    mode_t mode = place->status.st_mode;
    bool writes = access_for(flags) & W_OK;
    if (flags & O_CREAT && flags & O_EXCL)
        return -EEXIST;
    if (S_ISDIR(mode))
        return (flags & O_CREAT || writes) && (flags & O_TMPFILE) != O_TMPFILE ? -EISDIR : 0;
    if (flags & O_DIRECTORY)
        return -ENOTDIR;
    if (writes && !place->is_nameless && (S_ISBLK(mode) || S_ISCHR(mode)) &&
        !is_harmless(&place->status))
        refuse("%s is a device, which bento cannot copy: use a pool in a file, or tune --in-place",
               place->path);
    return S_ISLNK(mode) && !(flags & O_PATH) ? -ELOOP : 0;
}

long handle_open(void) {
    struct open_how how = {.flags = ARGUMENT(OPEN_FLAGS), .mode = ARGUMENT(MODE)};
    if (HAS_ARGUMENT(OPEN_HOW) && read_memory(ARGUMENT(OPEN_HOW), &how, sizeof how))
        return -EFAULT;
    if (how.resolve) /* Callers of openat2 know what to do on a kernel that lacks it. */
        return -ENOSYS;
    int flags = how.flags;
    if (flags & O_PATH)
        flags &= O_PATH | O_CLOEXEC | O_DIRECTORY | O_NOFOLLOW;
    if (flags & O_CREAT && flags & O_DIRECTORY)
        return -EINVAL;
    bool stays = flags & O_NOFOLLOW || (flags & O_CREAT && flags & O_EXCL);
    int lookup = (stays ? AT_SYMLINK_NOFOLLOW : 0) | (flags & O_CREAT ? TO_CREATE : 0);
    struct place place;
    int error = resolve(ARGUMENT(FOLDER), ARGUMENT(PATH), lookup, &place);
    if (error || (place.status.st_mode && (error = check_kind(&place, flags))))
        return error;
    if (place.owner == ABSENT)
        return flags & O_CREAT ? open_new(&place, flags, how.mode) : -ENOENT;
    if (S_ISDIR(place.status.st_mode))
        forget_closed_listings();
    if (place.owner == SYSTEM)
        return open_system(&place, flags, how.mode);
    if ((flags & O_TMPFILE) == O_TMPFILE)
        return open_unnamed(&place, flags, how.mode);
    return place.owner == USERS ? open_users(&place, flags) : open_existing(&place, flags);
}

long handle_truncate(void) {
    struct place place;
    int error = (off_t)ARGUMENT(SIZE) < 0 ? -EINVAL : resolve_subject(&place);
    if (error)
        return error;
    if (!S_ISREG(place.status.st_mode))
        return S_ISDIR(place.status.st_mode) ? -EISDIR : -EINVAL;
    if ((error = check_access(&place, W_OK)))
        return error;
    refuse_if_locked(&place);
    make_private(&place, ARGUMENT(SIZE));
    log_truncation(&place, ARGUMENT(SIZE));
    return or_error(truncate(handle_of(&place), ARGUMENT(SIZE)));
}

/* A descriptor that cannot be seen is read-only or private already, as all are. */
static bool find_open_file(struct place *place) {
    int descriptor = ARGUMENT(FD);
    return descriptor >= 0 && !access(descriptor_link(descriptor), F_OK) &&
           !resolve_descriptor(descriptor, place);
}

static uint64_t room_at(const struct place *place) {
    struct statvfs room;
    return statvfs(handle_of(place), &room) || !room.f_blocks ? UINT64_MAX
                                                              : room.f_bavail * room.f_frsize;
}

/* A pool that only the view has no room for is not the program's failure. */
long handle_allocate(void) {
    struct place place, home;
    if (ARGUMENT(MODE) & FALLOC_FL_PUNCH_HOLE || !find_open_file(&place) || place.owner != PRIVATE)
        return RUN_IN_KERNEL;
    uint64_t size = ARGUMENT(SIZE), held = place.status.st_blocks * 512;
    if (size <= held || size - held <= room_at(&place))
        return RUN_IN_KERNEL;
    find_home(&place, &home);
    if (size - held <= room_at(&home))
        refuse_for_room(place.path);
    return RUN_IN_KERNEL;
}

/* Whether a file is mapped directly, or new files in a folder would be. */
static bool is_dax(const struct place *place) {
    enum { ATTRIBUTE_DAX = 0x200000 };
    struct statx status;
    struct fsxattr inherited;
    if (!S_ISDIR(place->status.st_mode))
        return !statx(AT_FDCWD, handle_of(place), 0, 0, &status) &&
               status.stx_attributes & ATTRIBUTE_DAX;
    int folder = for_this_call(open(handle_of(place), O_RDONLY));
    return !ioctl(folder, FS_IOC_FSGETXATTR, &inherited) && inherited.fsx_xflags & FS_XFLAG_DAX;
}

static long map_synchronously(const struct place *copy) {
    struct place home;
    find_home(copy, &home);
    /* With dax=always, no folder has the flag. */
    bool is_beside = S_ISDIR(home.status.st_mode) && home.status.st_dev == copy->status.st_dev;
    if (is_dax(copy))
        return is_beside || is_dax(&home) ? RUN_IN_KERNEL : -EOPNOTSUPP;
    if (!is_dax(&home))
        return RUN_IN_KERNEL;
    refuse("%s is mapped with DAX, and its private copy is not, so MAP_SYNC would fail: "
           "set TMPDIR to a folder with DAX on that file system",
           copy->path);
}

long handle_mmap(void) {
    int flags = ARGUMENT(FLAGS);
    struct place place;
    if (flags & MAP_ANONYMOUS || !find_open_file(&place))
        return RUN_IN_KERNEL;
    /* A read-only mapping must show later writes too. The system's own files get none. */
    if (place.owner != USERS || (!under(place.path, "/usr") && !check_access(&place, W_OK)))
        make_descriptor_private(ARGUMENT(FD));
    bool is_synchronous = (flags & MAP_TYPE) == MAP_SHARED_VALIDATE && flags & MAP_SYNC;
    return is_synchronous && find_open_file(&place) && place.owner == PRIVATE
               ? map_synchronously(&place)
               : RUN_IN_KERNEL;
}

/* A JVM tries the lock on each other JVM's counters, and removes the files that are free. */
static bool is_another_jvms(const struct place *place) {
    return place->owner == USERS && S_ISREG(place->status.st_mode) &&
           !fnmatch("/tmp/hsperfdata_*/[0-9]*", place->path, FNM_PATHNAME);
}

/* A lock on the user's file or folder would keep the user's own processes out, and other runs. */
long handle_flock(void) {
    struct place place;
    if (!find_open_file(&place))
        return RUN_IN_KERNEL;
    if (is_another_jvms(&place))
        return -EWOULDBLOCK;
    if (S_ISDIR(place.status.st_mode) && !check_access(&place, W_OK))
        make_attributes_private(&place);
    make_descriptor_private(ARGUMENT(FD));
    return RUN_IN_KERNEL;
}

long handle_exec(void) {
    struct place place;
    char name[PATH_MAX];
    catch_up_with_copies();
    int error = read_name(ARGUMENT(PATH), name);
    if (error || !*name)
        return RUN_IN_KERNEL;
    if ((error = resolve_subject(&place)))
        return error;
    if (place.kernel_agrees || (place.owner == PRIVATE && behind_private(name)))
        return RUN_IN_KERNEL;
    if (!S_ISREG(place.status.st_mode) || check_access(&place, X_OK))
        return -EACCES;
    /* The kernel finds the program, and knows nothing of the view. */
    struct stat found;
    char start[48];
    int descriptor = ARGUMENT(FOLDER);
    sprintf(start, descriptor == AT_FDCWD ? "/proc/%d/cwd" : "/proc/%d/fd/%d", caller.tid,
            descriptor);
    int folder = for_this_call(open(start, O_PATH));
    bool is_same = !fstatat(folder, name, &found, 0) && is_same_file(&found, &place.status);
    /* bento marks a swapped build with the sticky bit. A client then runs the user's own. */
    if (is_same || (folder < 0 && place.owner == USERS) || place.status.st_mode & S_ISVTX)
        return RUN_IN_KERNEL;
    refuse("cannot run %s in the private view, since the command itself made or changed it, or a "
           "folder on the way to it: do that before bento starts",
           name);
}
