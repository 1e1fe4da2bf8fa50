/* What the view holds at a path. Private entries are only ever reached beneath their store. */
#include <linux/openat2.h>

#include "view.h"

const char *under(const char *path, const char *folder) {
    size_t length = strlen(folder);
    bool inside = !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
    return inside ? path + length : NULL;
}

const char *behind_private(const char *path) {
    const char *shown = NULL;
    for (size_t i = 0; i < view.store_count && !shown; i++)
        shown = under(path, view.stores[i].files_path);
    return shown;
}

const struct store *store_of(const char *path) {
    const struct store *store = view.stores + view.store_count - 1;
    while (store > view.stores && !under(path, store->mount))
        store--;
    return store;
}

static bool is_writable(const char *path) {
    for (size_t i = 0; i < view.writable_count; i++)
        if (under(path, view.writable[i]))
            return true;
    return false;
}

static bool is_system(const char *path) {
    return under(path, "/proc") || under(path, "/sys") || under(path, "/dev/mqueue") ||
           is_writable(path);
}

static const char *relative(const char *path) { return *path ? path + 1 : "."; }

const char *last_name(const char *path) { return *path ? strrchr(path, '/') + 1 : "."; }

int open_beneath(int root, const char *path, int flags, mode_t mode) {
    struct open_how how = {flags | O_NOFOLLOW, mode, RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS};
    return syscall(SYS_openat2, root, relative(path), &how, sizeof how);
}

static int open_holder(int root, const char *path) {
    char *above = strndupa(path, *path ? strrchr(path, '/') - path : 0);
    int folder = open_beneath(root, above, O_PATH | O_DIRECTORY, 0);
    if (folder >= 0 || errno != ENOENT || !*above)
        return folder;
    int outer = open_holder(root, above);
    if (mkdirat(outer, last_name(above), 0777) && errno == ENOSPC)
        refuse_for_room(above);
    close(outer);
    return open_beneath(root, above, O_PATH | O_DIRECTORY, 0);
}

int folder_beneath(int root, const char *path) { return for_this_call(open_holder(root, path)); }

const char *own_link(int descriptor) {
    static char paths[4][32];
    static size_t next;
    char *path = paths[next++ % COUNT(paths)];
    sprintf(path, "/proc/self/fd/%d", descriptor);
    return path;
}

static int open_handle(const struct place *place) {
    if (place->owner == PRIVATE || place->has_own_attributes)
        return for_this_call(open_beneath(store_of(place->path)->files, place->path, O_PATH, 0));
    int flags = place->is_nameless ? O_PATH : O_PATH | O_NOFOLLOW;
    return for_this_call(open(*place->path ? place->path : "/", flags));
}

const char *handle_of(const struct place *place) { return own_link(open_handle(place)); }

/* Through a descriptor, since the caller need not be able to search the folders above. */
int check_access(const struct place *place, int mode) {
    int file = open_handle(place);
    if (file < 0)
        return -errno;
    act_as_caller(true);
    int result = or_error(syscall(SYS_faccessat2, file, "", mode, AT_EMPTY_PATH | AT_EACCESS));
    act_as_caller(false);
    return result;
}

const char *key_of(const struct stat *status) {
    static char key[48];
    snprintf(key, sizeof key, "%lx-%lx", status->st_dev, status->st_ino);
    return key;
}

/* A file that was copied under one of its names is private under all of them. */
static bool adopt_other_name(const struct place *place) {
    if (S_ISDIR(place->status.st_mode) || place->status.st_nlink < 2)
        return false;
    int spares =
        for_this_call(openat(store_of(place->path)->links, key_of(&place->status), O_PATH));
    int folder = spares < 0 ? -1 : folder_beneath(store_of(place->path)->files, place->path);
    for (nlink_t i = 0; folder >= 0 && i < place->status.st_nlink; i++) {
        char name[24];
        sprintf(name, "%lu", i);
        if (!linkat(spares, name, folder, last_name(place->path), 0))
            return !unlinkat(spares, name, 0);
        if (errno != ENOENT)
            return errno == EEXIST;
    }
    return false;
}

static bool is_missing(void) { return errno == ENOENT || errno == ENOTDIR || errno == ELOOP; }

/* `has_private` and `has_marks` come in as whether that is possible. */
static int look_up_where_possible(struct place *place) {
    const char *path = *place->path ? place->path : "/";
    const struct store *store = store_of(place->path);
    place->covers_users = place->has_own_attributes = place->is_nameless = false;
    if (is_system(path)) {
        place->owner = SYSTEM;
        place->has_private = place->has_marks = false;
        if (lstat(path, &place->status))
            place->status = (struct stat){0};
        return 0;
    }
    struct stat private, mark;
    if (place->has_private) {
        int file = open_beneath(store->files, place->path, O_PATH, 0);
        if (file < 0 && !is_missing())
            return -errno;
        if ((place->has_private = file >= 0))
            fstat(file, &private), close(file);
    }
    bool is_hidden = false;
    if (place->has_marks) {
        bool is_marked = !fstatat(view.hidden, relative(place->path), &mark, 0);
        is_hidden = is_marked ? S_ISREG(mark.st_mode) : errno == ENOTDIR;
        place->has_marks = is_marked || is_hidden;
    }
    if (!is_hidden && !(place->covers_users = !lstat(path, &place->status)) && !is_missing())
        return -errno;
    if (place->covers_users && !place->has_private && adopt_other_name(place))
        return look_up(place);
    bool is_merged = place->covers_users && place->has_private && S_ISDIR(private.st_mode) &&
                     S_ISDIR(place->status.st_mode);
    place->has_own_attributes =
        is_merged && !faccessat(store->links, key_of(&place->status), F_OK, 0);
    place->owner = place->has_private && !is_merged ? PRIVATE
                   : place->covers_users            ? USERS
                                                    : ABSENT;
    if (place->owner == PRIVATE || place->has_own_attributes)
        place->status = private;
    else if (place->owner == ABSENT)
        place->status = (struct stat){0};
    place->kernel_agrees &= !is_hidden && place->owner != PRIVATE && !place->has_own_attributes;
    return 0;
}

int look_up(struct place *place) {
    place->has_private = place->has_marks = true;
    return look_up_where_possible(place);
}

bool look_up_plain_folder(struct place *place) {
    const struct open_how how = {O_PATH | O_DIRECTORY, 0, RESOLVE_NO_SYMLINKS};
    if (is_system(place->path) ||
        for_this_call(syscall(SYS_openat2, AT_FDCWD, place->path, &how, sizeof how)) < 0)
        return false;
    int private =
        for_this_call(open_beneath(store_of(place->path)->files, place->path, how.flags, 0));
    if (private < 0 && errno != ENOENT)
        return false;
    bool agreed = place->kernel_agrees;
    place->has_private = private >= 0;
    place->has_marks = true;
    if (!look_up_where_possible(place) && place->owner == USERS)
        return true;
    place->kernel_agrees = agreed;
    return false;
}

int descend(struct place *place, const char *name) {
    size_t length = strlen(place->path);
    const struct store *store = store_of(place->path);
    if (length + strlen(name) + 2 > PATH_MAX || strlen(name) > NAME_MAX)
        return -ENAMETOOLONG;
    place->path[length] = '/';
    strcpy(place->path + length + 1, name);
    place->has_private |= store_of(place->path) != store;
    return look_up_where_possible(place);
}

int ascend(struct place *place) {
    if (*place->path)
        *strrchr(place->path, '/') = 0;
    return look_up(place);
}

void find_home(const struct place *place, struct place *home) {
    for (*home = *place; home->owner != SYSTEM && !home->covers_users && *home->path;)
        ascend(home);
    if (home->owner != SYSTEM) {
        home->owner = USERS;
        home->has_own_attributes = false;
        lstat(*home->path ? home->path : "/", &home->status);
    }
}

bool is_changeable(const struct place *place) {
    char target[PATH_MAX] = {0};
    if (!place->is_nameless)
        return place->owner == PRIVATE || place->has_own_attributes || is_writable(place->path);
    return readlink(place->path, target, sizeof target - 1) > 0 &&
           (*target != '/' || !place->status.st_nlink || behind_private(target) ||
            is_writable(target));
}
