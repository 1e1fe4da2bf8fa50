/* Opening, mapping, locking and running files. */
#include <dirent.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include "view.h"

enum { INODE_BITS = 1 << 16 };

/* Inodes that may be open for reading, so that few copies cost a look through the descriptors. */
static bool was_read[INODE_BITS];

static bool read_position(int descriptor, long long *position, unsigned *flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fdinfo/%d", caller.tid, descriptor);
    FILE *info = fopen(path, "r");
    bool found = info && fscanf(info, "pos: %lld flags: %o", position, flags) == 2;
    if (info)
        fclose(info);
    return found;
}

static void point_at_copy(int descriptor, const struct place *copy) {
    long long position;
    unsigned flags;
    if (!read_position(descriptor, &position, &flags))
        return;
    int file = openat(AT(copy), flags & ~(O_PATH | O_NOATIME));
    if (file < 0)
        refuse("cannot open the private copy of %s: %s", copy->path, strerror(errno));
    lseek(file, position, SEEK_SET);
    replace_descriptor(descriptor, file, flags & O_CLOEXEC);
    close(file);
}

/* What the caller already has open for reading must show what it is about to write. */
static void copy_for_caller(struct place *place, bool with_data) {
    struct stat original = place->status, opened;
    refuse_if_locked(place);
    make_private(place, with_data);
    if (!was_read[original.st_ino % INODE_BITS])
        return;
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", caller.tid);
    DIR *descriptors = opendir(path);
    for (struct dirent *entry; descriptors && (entry = readdir(descriptors));)
        if (!fstatat(dirfd(descriptors), entry->d_name, &opened, 0) &&
            opened.st_ino == original.st_ino && opened.st_dev == original.st_dev)
            point_at_copy(atoi(entry->d_name), place);
    if (descriptors)
        closedir(descriptors);
}

bool make_descriptor_private(int descriptor) {
    struct place place;
    struct stat opened;
    if (resolve_name(descriptor, "", AT_EMPTY_PATH, &place) || place.owner == SYSTEM)
        return true;
    if (stat(descriptor_link(descriptor), &opened))
        return true;
    if (place.owner == PRIVATE && opened.st_ino == place.status.st_ino &&
        opened.st_dev == place.status.st_dev)
        return true;
    if (!S_ISREG(opened.st_mode) || !S_ISREG(place.status.st_mode))
        return false;
    if (place.owner == USERS)
        copy_for_caller(&place, true);
    point_at_copy(descriptor, &place);
    return true;
}

void reopen_privately(int descriptor) {
    struct place place;
    char path[PATH_MAX] = {0};
    caller.tid = caller.pid = getpid();
    if ((fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY ||
        readlink(descriptor_link(descriptor), path, sizeof path - 1) < 0 ||
        resolve_name(AT_FDCWD, path, 0, &place) || !S_ISREG(place.status.st_mode))
        return;
    make_private(&place, true);
    int file = openat(AT(&place), fcntl(descriptor, F_GETFL));
    if (file < 0)
        refuse("cannot open the private copy of %s: %s", path, strerror(errno));
    lseek(file, lseek(descriptor, 0, SEEK_CUR), SEEK_SET);
    dup2(file, descriptor);
    close(file);
}

static bool is_storage(const struct stat *device) {
    char link[64], class[PATH_MAX] = {0};
    if (!S_ISCHR(device->st_mode))
        return S_ISBLK(device->st_mode);
    snprintf(link, sizeof link, "/sys/dev/char/%u:%u/subsystem", major(device->st_rdev),
             minor(device->st_rdev));
    return readlink(link, class, sizeof class - 1) > 0 && !strcmp(basename(class), "dax");
}

static bool is_randomness(const struct stat *device) {
    return S_ISCHR(device->st_mode) &&
           (device->st_rdev == makedev(1, 8) || device->st_rdev == makedev(1, 9));
}

struct slow_open {
    struct place place;
    uint64_t id;
    int flags;
};

static void *open_slowly(void *argument) {
    struct slow_open *call = argument;
    int file = openat(AT(&call->place), call->flags);
    send_answer(call->id, give_descriptor(call->id, file, call->flags & O_CLOEXEC));
    free(call);
    return NULL;
}

/* A FIFO's open waits for its other end, whose open must be answered meanwhile. */
static long open_fifo(const struct place *place, int flags) {
    struct slow_open *call = resize(NULL, sizeof *call);
    *call = (struct slow_open){*place, caller.id, flags & ~O_CREAT};
    pthread_t thread;
    if (pthread_create(&thread, NULL, open_slowly, call))
        refuse("the private view cannot start a thread");
    pthread_detach(thread);
    return ANSWERED;
}

static int access_for(int flags) {
    int mode = flags & O_ACCMODE;
    return (mode != O_WRONLY ? R_OK : 0) | (mode != O_RDONLY || flags & O_TRUNC ? W_OK : 0);
}

static long open_here(const struct place *place, int flags, mode_t mode) {
    int error;
    bool is_private = folder_of(place) == view.files;
    if (flags & O_PATH) /* Such a descriptor cannot be handed over. */
        flags = (flags & (O_CLOEXEC | O_DIRECTORY | O_NOFOLLOW)) | O_RDONLY | O_NONBLOCK;
    if (place->owner == USERS && (error = check_access(place, access_for(flags))))
        return error;
    if (S_ISFIFO(place->status.st_mode))
        return open_fifo(place, flags);
    act_as_caller(is_private);
    int file = openat(AT(place), flags | O_NOCTTY, mode & ~caller.umask);
    act_as_caller(false);
    if (file < 0 && is_private && errno == ENOSPC)
        refuse("no room for the private %s: set TMPDIR to a folder with room", place->path);
    return give_descriptor(caller.id, file, flags & O_CLOEXEC);
}

static long open_unnamed(struct place *folder, int flags, mode_t mode) {
    int error = check_access(folder, W_OK | X_OK);
    if (error)
        return error;
    make_parents(view.files, folder->path);
    mkdirat(view.files, relative(folder->path), 0777);
    folder->owner = PRIVATE;
    return open_here(folder, flags, mode);
}

static long open_users(struct place *place, int flags) {
    int error;
    bool writes = access_for(flags) & W_OK;
    if (flags & O_CREAT && flags & O_EXCL)
        return -EEXIST;
    if (writes && is_storage(&place->status))
        refuse("%s is a device, which bento cannot copy: use a pool in a file", place->path);
    if (!writes && is_randomness(&place->status) && is_pinned(PIN_RANDOM))
        return give_descriptor(caller.id, open_pinned_randomness(), flags & O_CLOEXEC);
    if (writes && S_ISREG(place->status.st_mode)) {
        if (flags & O_DIRECTORY)
            return -ENOTDIR;
        if ((error = check_access(place, access_for(flags))))
            return error;
        copy_for_caller(place, !(flags & O_TRUNC));
        return open_here(place, flags, 0);
    }
    was_read[place->status.st_ino % INODE_BITS] = true;
    if (place->kernel_agrees)
        return RUN_IN_KERNEL;
    return open_here(place, S_ISDIR(place->status.st_mode) ? flags : flags & ~O_CREAT, 0);
}

long handle_open(void) {
    const uint64_t *arguments = caller.arguments;
    int folder = AT_FDCWD, error;
    if (caller.number == SYS_openat || caller.number == SYS_openat2)
        folder = *arguments++;
    struct open_how how = {.flags = arguments[1], .mode = arguments[2]};
    if (caller.number == SYS_creat)
        how = (struct open_how){.flags = O_CREAT | O_WRONLY | O_TRUNC, .mode = arguments[1]};
    if (caller.number == SYS_openat2 && read_memory(arguments[1], &how, sizeof how))
        return -EFAULT;
    if (how.resolve) /* Callers of openat2 know what to do on a kernel that lacks it. */
        return -ENOSYS;
    int flags = how.flags;
    if (flags & O_PATH)
        flags &= O_PATH | O_CLOEXEC | O_DIRECTORY | O_NOFOLLOW;
    bool stays = flags & O_NOFOLLOW || (flags & O_CREAT && flags & O_EXCL);
    struct place place;
    if ((error = resolve(folder, arguments[0], stays ? AT_SYMLINK_NOFOLLOW : 0, &place)))
        return error;
    if (S_ISDIR(place.status.st_mode))
        forget_closed_listings();
    if (place.owner == SYSTEM)
        return place.kernel_agrees ? RUN_IN_KERNEL : open_here(&place, flags, how.mode);
    if ((flags & O_TMPFILE) == O_TMPFILE && S_ISDIR(place.status.st_mode))
        return open_unnamed(&place, flags, how.mode);
    if (place.owner == USERS)
        return open_users(&place, flags);
    if (place.owner == ABSENT) {
        if (!(flags & O_CREAT))
            return -ENOENT;
        if ((error = place.must_be_folder ? -EISDIR : prepare_entry(&place)))
            return error;
    }
    return open_here(&place, flags, how.mode);
}

long handle_truncate(void) {
    struct place place;
    int error = resolve(AT_FDCWD, caller.arguments[0], 0, &place);
    if (error || place.owner == ABSENT)
        return error ? error : -ENOENT;
    if (!S_ISREG(place.status.st_mode))
        return S_ISDIR(place.status.st_mode) ? -EISDIR : -EINVAL;
    if ((error = check_access(&place, W_OK)))
        return error;
    if (place.owner == USERS)
        copy_for_caller(&place, caller.arguments[1]);
    int file = openat(AT(&place), O_WRONLY);
    long result = or_error(file < 0 ? -1 : ftruncate(file, caller.arguments[1]));
    close(file);
    return result;
}

/* Whether files at this path, or else in the nearest folder above it, are mapped directly. */
static bool is_dax(const char *path) {
    enum { ATTRIBUTE_DAX = 0x200000 };
    char nearest[PATH_MAX];
    struct statx status;
    strcpy(nearest, path);
    while (statx(AT_FDCWD, *nearest ? nearest : "/", 0, 0, &status) && *nearest)
        *strrchr(nearest, '/') = 0;
    if (!S_ISDIR(status.stx_mode))
        return status.stx_attributes & ATTRIBUTE_DAX;
    int file = open(*nearest ? nearest : "/", O_TMPFILE | O_RDWR, 0600);
    bool found =
        !statx(file, "", AT_EMPTY_PATH, 0, &status) && status.stx_attributes & ATTRIBUTE_DAX;
    close(file);
    return found;
}

static long map_synchronously(int descriptor) {
    struct place place;
    char copy[2 * PATH_MAX];
    if (resolve_name(descriptor, "", AT_EMPTY_PATH, &place) || place.owner != PRIVATE)
        return RUN_IN_KERNEL;
    snprintf(copy, sizeof copy, "%s%s", view.files_path, place.path);
    if (strlen(copy) >= PATH_MAX || is_dax(place.path) == is_dax(copy))
        return RUN_IN_KERNEL;
    if (is_dax(copy))
        return -EOPNOTSUPP;
    refuse("%s is on a DAX file system, and its private copy is not, so MAP_SYNC would fail: "
           "set TMPDIR to a folder on that file system",
           place.path);
}

/* A descriptor that cannot be seen is read-only or private already, as all are. */
static bool is_visible(int descriptor) { return !access(descriptor_link(descriptor), F_OK); }

long handle_mmap(void) {
    int flags = caller.arguments[3], descriptor = caller.arguments[4];
    struct place place;
    if (flags & MAP_ANONYMOUS || descriptor < 0 || !is_visible(descriptor) ||
        resolve_name(descriptor, "", AT_EMPTY_PATH, &place))
        return RUN_IN_KERNEL;
    /* A read-only mapping must show later writes too. The system's own files get none. */
    if (place.owner == PRIVATE ||
        (place.owner == USERS && strncmp(place.path, "/usr/", 5) && !check_access(&place, W_OK)))
        make_descriptor_private(descriptor);
    bool is_validated = (flags & MAP_TYPE) == MAP_SHARED_VALIDATE;
    return is_validated && flags & MAP_SYNC ? map_synchronously(descriptor) : RUN_IN_KERNEL;
}

/* A lock on the user's file would keep the user's own processes out. */
long handle_flock(void) {
    if (is_visible(caller.arguments[0]))
        make_descriptor_private(caller.arguments[0]);
    return RUN_IN_KERNEL;
}

long handle_exec(void) {
    const uint64_t *arguments = caller.arguments;
    struct place place;
    char name[PATH_MAX];
    bool is_at = caller.number == SYS_execveat;
    int error = read_name(arguments[is_at], name);
    if (error || !*name)
        return RUN_IN_KERNEL;
    if ((error = resolve_name(is_at ? (int)arguments[0] : AT_FDCWD, name, 0, &place)))
        return error;
    if (place.owner == ABSENT)
        return -ENOENT;
    if (place.kernel_agrees || (place.owner == PRIVATE && behind_private(name)))
        return RUN_IN_KERNEL;
    if (!S_ISREG(place.status.st_mode) || check_access(&place, X_OK))
        return -EACCES;
    /* The kernel finds the program, and knows nothing of the view. */
    struct stat found;
    int folder = open(descriptor_link(is_at ? (int)arguments[0] : AT_FDCWD), O_PATH);
    bool is_same = !fstatat(folder, name, &found, 0) && found.st_ino == place.status.st_ino &&
                   found.st_dev == place.status.st_dev;
    close(folder);
    /* bento marks a swapped build with the sticky bit. A client then runs the user's own. */
    if (is_same || (folder < 0 && place.owner == USERS) || place.status.st_mode & S_ISVTX)
        return RUN_IN_KERNEL;
    refuse("cannot run %s in the private view, since the command itself made or changed it, or a "
           "folder on the way to it: do that before bento starts",
           name);
}
