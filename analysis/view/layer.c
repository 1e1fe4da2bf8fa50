/* Copying the user's entries into the view, and hiding them. The user's are only ever read. */
#include <ftw.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/xattr.h>

#include "view.h"

/* Another supervisor's test for a lock is itself a lock, for a moment. */
enum { LOCK_TRIES = 20, LOCK_PAUSE_MICROSECONDS = 5000 };

void make_parents(int root, const char *path) {
    char prefix[PATH_MAX];
    strcpy(prefix, relative(path));
    for (char *slash = prefix; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = 0;
        mkdirat(root, prefix, 0777);
    }
}

static _Noreturn void cannot_copy(const char *path) {
    refuse("cannot make a private copy of %s: %s%s", path, strerror(errno),
           errno == ENOSPC || errno == EDQUOT ? "; set TMPDIR to a folder with room" : "");
}

static bool is_locked(int file) {
    struct flock range = {.l_type = F_WRLCK};
    if (!fcntl(file, F_OFD_GETLK, &range) && range.l_type != F_UNLCK && range.l_pid != caller.pid)
        return true;
    if (flock(file, LOCK_EX | LOCK_NB))
        return errno == EWOULDBLOCK;
    flock(file, LOCK_UN);
    return false;
}

void refuse_if_locked(const struct place *place) {
    if (place->owner != USERS || !S_ISREG(place->status.st_mode))
        return;
    int file = open(place->path, O_RDONLY | O_NONBLOCK);
    for (int tries = 1; file >= 0 && is_locked(file); tries++) {
        if (tries == LOCK_TRIES)
            refuse("%s is locked by another process: stop that process, or use a copy of the file",
                   place->path);
        usleep(LOCK_PAUSE_MICROSECONDS);
    }
    close(file);
}

/* Holes stay holes. */
static bool copy_data(int source, int target, off_t size) {
    if (ftruncate(target, size))
        return false;
    for (off_t at = 0; (at = lseek(source, at, SEEK_DATA)) >= 0;) {
        off_t end = lseek(source, at, SEEK_HOLE);
        if (end < 0 || lseek(target, at, SEEK_SET) < 0)
            return false;
        while (at < end) {
            ssize_t sent = sendfile(target, source, &at, end - at);
            if (sent <= 0)
                return sent == 0;
        }
    }
    return errno == ENXIO;
}

static void copy_extended_attributes(int source, int target) {
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    ssize_t size = flistxattr(source, names, sizeof names);
    for (char *name = names; name < names + size; name += strlen(name) + 1) {
        ssize_t length = fgetxattr(source, name, value, sizeof value);
        if (length >= 0)
            fsetxattr(target, name, value, length, 0);
    }
}

static void copy_attributes(const struct stat *status, int folder, const char *name) {
    /* Only root can keep another's ownership. */
    (void)!fchownat(folder, name, status->st_uid, status->st_gid, AT_SYMLINK_NOFOLLOW);
    if (!S_ISLNK(status->st_mode))
        fchmodat(folder, name, status->st_mode & 07777, 0);
    utimensat(folder, name, (struct timespec[]){status->st_atim, status->st_mtim},
              AT_SYMLINK_NOFOLLOW);
}

/* The copy gets its name only when it is whole, and the first supervisor to finish one wins. */
static void copy_file(const struct place *place, bool with_data) {
    char draft[48];
    snprintf(draft, sizeof draft, "draft-%d", getpid());
    int target = openat(view.links, draft, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    int source = open(place->path, O_RDONLY);
    if (target < 0 || (with_data && source < 0))
        cannot_copy(place->path);
    if (with_data && !copy_data(source, target, place->status.st_size))
        cannot_copy(place->path);
    copy_extended_attributes(source, target);
    close(source);
    close(target);
    copy_attributes(&place->status, view.links, draft);
    if (linkat(view.links, draft, view.files, relative(place->path), 0)) {
        if (errno != EEXIST)
            cannot_copy(place->path);
    } else if (place->status.st_nlink > 1) {
        char key[48];
        snprintf(key, sizeof key, "%lx-%lx", place->status.st_dev, place->status.st_ino);
        renameat(view.links, draft, view.links, key);
    }
    unlinkat(view.links, draft, 0);
}

static void copy_folder(const struct place *folder) {
    struct listing *listing = list_folder(folder);
    struct place *child = resize(NULL, sizeof *child);
    if (!listing || (mkdirat(view.files, relative(folder->path), 0777) && errno != EEXIST))
        cannot_copy(folder->path);
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->entries[i].name;
        if (!strcmp(name, ".") || !strcmp(name, ".."))
            continue;
        strcpy(child->path, folder->path);
        if ((errno = -join(child->path, name)) || (errno = -look_up(child)))
            cannot_copy(folder->path);
        refuse_if_locked(child);
        make_private(child, true);
    }
    free(child);
    free_listings(listing);
    hide(folder->path);
}

static void copy_special(const struct place *place) {
    char target[PATH_MAX] = {0};
    const char *name = relative(place->path);
    bool failed = S_ISLNK(place->status.st_mode)
                      ? readlink(place->path, target, sizeof target - 1) < 0 ||
                            symlinkat(target, view.files, name)
                      : mknodat(view.files, name, place->status.st_mode, place->status.st_rdev);
    if (failed && errno != EEXIST)
        cannot_copy(place->path);
}

void make_private(struct place *place, bool with_data) {
    if (place->owner != USERS)
        return;
    make_parents(view.files, place->path);
    if (S_ISREG(place->status.st_mode)) {
        copy_file(place, with_data);
    } else {
        (S_ISDIR(place->status.st_mode) ? copy_folder : copy_special)(place);
        copy_attributes(&place->status, view.files, relative(place->path));
    }
    if (look_up(place) || place->owner != PRIVATE)
        cannot_copy(place->path);
}

static int remove_mark(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

void hide(const char *path) {
    char marks[PATH_MAX + 32];
    make_parents(view.hidden, path);
    snprintf(marks, sizeof marks, "/proc/self/fd/%d%s", view.hidden, path);
    struct stat mark;
    if (!stat(marks, &mark) && S_ISDIR(mark.st_mode))
        nftw(marks, remove_mark, 16, FTW_DEPTH | FTW_PHYS);
    if (mknodat(view.hidden, relative(path), S_IFREG | 0666, 0) && errno != EEXIST &&
        errno != ENOTDIR)
        refuse("cannot remove %s from the private view: %s", path, strerror(errno));
}

int prepare_entry(const struct place *place) {
    struct place parent;
    parent_place(place, &parent);
    int error = check_access(&parent, W_OK | X_OK);
    if (error)
        return error;
    bool is_sticky = parent.status.st_mode & S_ISVTX;
    if (is_sticky && place->owner != ABSENT && caller.uid && caller.uid != parent.status.st_uid &&
        caller.uid != place->status.st_uid)
        return -EPERM;
    make_parents(view.files, place->path);
    return 0;
}
