/* Copying the user's entries into the view, and hiding them. The user's are only ever read. */
#include <ftw.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/xattr.h>

#include "view.h"

/* Another supervisor's test for a lock is itself a lock, for a moment. */
enum { LOCK_TRIES = 20, LOCK_PAUSE_MICROSECONDS = 5000 };

void refuse_for_room(const char *path) {
    const char *folder = store_of(path)->files_path;
    refuse("no space is left for a private copy of %s in %.*s: make room there%s", path,
           (int)(strstr(folder, "/" SCRATCH_PREFIX) - folder), folder,
           store_of(path)->mount[0] ? "" : ", or set TMPDIR to a folder with room");
}

static _Noreturn void cannot_copy(const char *path) {
    if (errno == ENOSPC || errno == EDQUOT)
        refuse_for_room(path);
    refuse("cannot make a private copy of %s: %s", path, strerror(errno));
}

static bool is_locked(int file) {
    struct flock range = {.l_type = F_WRLCK};
    if (!fcntl(file, F_OFD_GETLK, &range) && range.l_type != F_UNLCK && range.l_pid != caller_pid())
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

static void copy_attributes(const struct place *place, int folder, const char *name) {
    static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
    const struct stat *status = &place->status;
    const char *source = handle_of(place);
    const char *target = own_link(for_this_call(openat(folder, name, O_PATH | O_NOFOLLOW)));
    /* Only root can keep another's ownership. */
    (void)!chown(target, status->st_uid, status->st_gid);
    ssize_t size = listxattr(source, names, sizeof names);
    for (char *each = names; each < names + size; each += strlen(each) + 1) {
        ssize_t length = getxattr(source, each, value, sizeof value);
        if (length >= 0)
            setxattr(target, each, value, length, 0);
    }
    if (!S_ISLNK(status->st_mode))
        chmod(target, status->st_mode & 07777);
    utimensat(AT_FDCWD, target, (struct timespec[]){status->st_atim, status->st_mtim}, 0);
}

static bool make_draft(const struct place *place, bool with_data, int folder, const char *name) {
    char text[PATH_MAX] = {0};
    if (S_ISLNK(place->status.st_mode))
        return readlink(place->path, text, sizeof text - 1) > 0 && !symlinkat(text, folder, name);
    if (!S_ISREG(place->status.st_mode))
        return !mknodat(folder, name, place->status.st_mode, place->status.st_rdev);
    int target = for_this_call(openat(folder, name, O_WRONLY | O_CREAT | O_EXCL, 0600));
    int source = target >= 0 && with_data ? for_this_call(open(place->path, O_RDONLY)) : target;
    return source >= 0 && (!with_data || copy_data(source, target, place->status.st_size));
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void remove_tree(int root, const char *name) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", own_link(root), name);
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

/* The copy has as many links as the user's file has names. look_up puts each in its place. */
static bool offer_for_each_name(const struct stat *file, int links, const char *draft) {
    char folder[48], name[80];
    snprintf(folder, sizeof folder, "%s-names", draft);
    bool is_whole = !mkdirat(links, folder, 0700);
    for (nlink_t i = 0; is_whole && i < file->st_nlink; i++) {
        snprintf(name, sizeof name, "%s/%lu", folder, i);
        is_whole = !linkat(links, draft, links, name, 0);
    }
    if (is_whole && renameat(links, folder, links, key_of(file)))
        remove_tree(links, folder);
    return is_whole;
}

/* The copy gets its name only when it is whole, and the first supervisor to finish one wins. */
static void copy_file(const struct place *place, bool with_data) {
    int links = store_of(place->path)->links;
    char draft[32];
    snprintf(draft, sizeof draft, "draft-%d", getpid());
    if (!make_draft(place, with_data, links, draft))
        cannot_copy(place->path);
    copy_attributes(place, links, draft);
    if (place->status.st_nlink > 1 ? !offer_for_each_name(&place->status, links, draft)
                                   : linkat(links, draft, AT(place->path), 0) && errno != EEXIST)
        cannot_copy(place->path);
    unlinkat(links, draft, 0);
}

static void copy_entries(const struct place *folder) {
    struct listing *listing = list_folder(folder);
    struct place *child = resize(NULL, sizeof *child);
    if (!listing)
        cannot_copy(folder->path);
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->entries[i].name;
        if (!strcmp(name, ".") || !strcmp(name, ".."))
            continue;
        *child = *folder;
        if ((errno = -descend(child, name)) ||
            (errno = store_of(child->path) == store_of(folder->path) ? 0 : EXDEV))
            cannot_copy(folder->path);
        refuse_if_locked(child);
        make_private(child, true);
    }
    free(child);
    free_listings(listing);
}

static void copy_folder(const struct place *folder, bool with_entries) {
    if (mkdirat(AT(folder->path), 0777) && errno != EEXIST)
        cannot_copy(folder->path);
    if (with_entries)
        copy_entries(folder);
    copy_attributes(folder, AT(folder->path));
    if (with_entries)
        hide(folder->path);
    else
        mknodat(store_of(folder->path)->links, key_of(&folder->status), S_IFREG | 0600, 0);
}

static void copy(struct place *place, bool with_data, bool with_entries) {
    struct stat original = place->status;
    if (S_ISDIR(original.st_mode))
        copy_folder(place, with_entries);
    else
        copy_file(place, with_data);
    if (look_up(place) || !is_changeable(place))
        cannot_copy(place->path);
    follow_copy(&original, place);
}

void make_private(struct place *place, bool with_data) {
    if (place->owner == USERS)
        copy(place, with_data, true);
}

void make_attributes_private(struct place *place) {
    if (place->owner == USERS && !place->has_own_attributes)
        copy(place, true, false);
}

void hide(const char *path) {
    struct stat mark;
    int folder = folder_beneath(view.hidden, path);
    if (folder < 0 && errno == ENOTDIR) /* a folder above it is hidden already */
        return;
    if (!fstatat(folder, last_name(path), &mark, 0) && S_ISDIR(mark.st_mode))
        remove_tree(folder, last_name(path));
    if (mknodat(folder, last_name(path), S_IFREG | 0666, 0) && errno != EEXIST)
        refuse("cannot remove %s from the private view: %s", path, strerror(errno));
}

int check_entry(const struct place *place) {
    struct place parent = *place;
    int error = place->is_nameless ? -ENOENT : ascend(&parent);
    if (error || (error = check_access(&parent, W_OK | X_OK)))
        return error;
    bool is_others = place->owner != ABSENT && caller.uid && caller.uid != parent.status.st_uid &&
                     caller.uid != place->status.st_uid;
    return parent.status.st_mode & S_ISVTX && is_others ? -EPERM : 0;
}
