/* Following a name through the view, one component at a time, as the kernel would. */
#include <ctype.h>

#include "view.h"

enum { MAX_LINKS = 40 };

static const char *under(const char *path, const char *folder) {
    size_t length = strlen(folder);
    bool inside = !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
    return inside ? path + length : NULL;
}

const char *behind_private(const char *path) { return under(path, view.files_path); }

static bool is_system(const char *path) {
    if (view.writable[0] && under(path, view.writable[0]))
        return true;
    return under(path, "/proc") || under(path, "/sys") || under(path, "/dev/mqueue");
}

int folder_of(const struct place *place) {
    return place->owner == PRIVATE || place->owner == ABSENT ? view.files : AT_FDCWD;
}

const char *name_of(const struct place *place) {
    return folder_of(place) == view.files ? relative(place->path)
           : *place->path                 ? place->path
                                          : "/";
}

int join(char path[PATH_MAX], const char *name) {
    size_t length = strlen(path);
    if (length + strlen(name) + 2 > PATH_MAX)
        return -ENAMETOOLONG;
    path[length] = '/';
    strcpy(path + length + 1, name);
    return 0;
}

static bool is_hidden(const char *path) {
    struct stat mark;
    return fstatat(view.hidden, relative(path), &mark, 0) ? errno == ENOTDIR
                                                          : S_ISREG(mark.st_mode);
}

/* A file that was copied under one of its names is private under all of them. */
static bool adopt_other_name(struct place *place) {
    char key[48];
    if (!S_ISREG(place->status.st_mode) || place->status.st_nlink < 2)
        return false;
    snprintf(key, sizeof key, "%lx-%lx", place->status.st_dev, place->status.st_ino);
    if (faccessat(view.links, key, F_OK, 0))
        return false;
    make_parents(view.files, place->path);
    return !linkat(view.links, key, view.files, relative(place->path), 0);
}

int look_up(struct place *place) {
    const char *path = *place->path ? place->path : "/";
    place->covers_users = place->has_private = false;
    if (is_system(path)) {
        place->owner = SYSTEM;
        if (lstat(path, &place->status))
            place->status = (struct stat){0};
        return 0;
    }
    struct stat private;
    place->has_private = !fstatat(view.files, relative(place->path), &private, AT_SYMLINK_NOFOLLOW);
    if (!place->has_private && errno != ENOENT && errno != ENOTDIR)
        return -errno;
    if (!is_hidden(place->path)) {
        place->covers_users = !lstat(path, &place->status);
        if (!place->covers_users && errno != ENOENT && errno != ENOTDIR)
            return -errno;
    } else {
        place->kernel_agrees = false;
    }
    if (place->covers_users && !place->has_private && adopt_other_name(place))
        return look_up(place);
    bool is_merged = place->covers_users && place->has_private && S_ISDIR(private.st_mode) &&
                     S_ISDIR(place->status.st_mode);
    if (place->has_private && !is_merged) {
        place->owner = PRIVATE;
        place->status = private;
        place->kernel_agrees = false;
    } else if (place->covers_users) {
        place->owner = USERS;
    } else {
        place->owner = ABSENT;
        place->status = (struct stat){0};
    }
    return 0;
}

static void drop_last(char *path) {
    char *slash = strrchr(path, '/');
    if (slash)
        *slash = 0;
}

void parent_place(const struct place *place, struct place *parent) {
    *parent = *place;
    drop_last(parent->path);
    look_up(parent);
}

/* Through a descriptor, since the caller need not be able to search the folders above. */
int check_access(const struct place *place, int mode) {
    int file = openat(AT(place), O_PATH | O_NOFOLLOW);
    if (file < 0)
        return -errno;
    act_as_caller(true);
    int result = or_error(syscall(SYS_faccessat2, file, "", mode, AT_EMPTY_PATH | AT_EACCESS));
    act_as_caller(false);
    close(file);
    return result;
}

static int start_at(const char *path, struct place *place) {
    const char *shown = behind_private(path);
    place->kernel_agrees &= !shown;
    strcpy(place->path, shown ? shown : strcmp(path, "/") ? path : "");
    return look_up(place);
}

/* Where a link under /proc/PID leads. False if that has no name in the view, or if the command
 * could write to it when it started, as with its standard output. */
static bool read_open_link(const char *link, char target[PATH_MAX]) {
    struct stat own, opened, named;
    ssize_t size = readlink(link, target, PATH_MAX - 1);
    if (size < 0)
        return false;
    target[size] = 0;
    if (*target != '/' || lstat(link, &own) || stat(link, &opened) || lstat(target, &named))
        return false;
    if (opened.st_dev != named.st_dev || opened.st_ino != named.st_ino)
        return false;
    bool is_descriptor = (own.st_mode & 0777) != 0777;
    return behind_private(target) || !is_descriptor || !(own.st_mode & S_IWUSR);
}

static int start_at_descriptor(int descriptor, struct place *place) {
    char target[PATH_MAX];
    const char *link = descriptor_link(descriptor);
    const char *folder = descriptor == AT_FDCWD ? working_folder() : NULL;
    if (folder) {
        ssize_t size = readlink(link, target, sizeof target - 1);
        target[size > 1 ? size : 0] = 0;
        place->kernel_agrees = size > 0 && !strcmp(target, folder);
        return start_at(folder, place);
    }
    if (read_open_link(link, target))
        return start_at(target, place);
    if (stat(link, &place->status)) {
        if (errno == ENOENT)
            return -EBADF;
        refuse("process %d has changed its user or is not dumpable, so bento cannot see its "
               "files: that takes CAP_SYS_PTRACE (in Docker, --cap-add=SYS_PTRACE)",
               caller.pid);
    }
    if (S_ISDIR(place->status.st_mode) && place->status.st_nlink)
        refuse("cannot find the path of a folder that process %d uses, so its writes there "
               "cannot be kept private",
               caller.pid);
    strcpy(place->path, link);
    place->owner = SYSTEM;
    return S_ISDIR(place->status.st_mode) ? -ENOENT : 0;
}

/* Returns 1 for a link that only the kernel can follow. */
static int read_link(const struct place *link, char target[PATH_MAX]) {
    if (!strcmp(link->path, "/proc/self")) {
        sprintf(target, "%d", caller.pid);
    } else if (!strcmp(link->path, "/proc/thread-self")) {
        sprintf(target, "%d/task/%d", caller.pid, caller.tid);
    } else if (under(link->path, "/proc") && isdigit(link->path[strlen("/proc/")])) {
        return !read_open_link(link->path, target);
    } else {
        ssize_t size = readlinkat(AT(link), target, PATH_MAX - 1);
        if (size < 0)
            return -errno;
        target[size] = 0;
    }
    return 0;
}

static int enter(struct place *place, const char *name) {
    int error;
    if (place->owner == ABSENT || !place->status.st_mode)
        return -ENOENT;
    if (!S_ISDIR(place->status.st_mode))
        return -ENOTDIR;
    if (caller.is_other_user && place->owner != SYSTEM && (error = check_access(place, X_OK)))
        return error;
    if (view.pins & PIN_PID && !strcmp(place->path, "/proc") && atoi(name) >= FIRST_PINNED_PID)
        abandon_pin("pid");
    place->ends_in_dots = !strcmp(name, ".") || !strcmp(name, "..");
    if (!strcmp(name, ".."))
        drop_last(place->path);
    else if (!place->ends_in_dots && (error = join(place->path, name)))
        return error;
    return look_up(place);
}

static int walk(const char *name, bool follows_last, int *links, struct place *place) {
    int error = 0;
    if (*name == '/') {
        const char *shown = behind_private(name);
        place->kernel_agrees &= !shown;
        name = shown ? shown : name;
        error = start_at("/", place);
    }
    while (!error && *(name += strspn(name, "/"))) {
        char component[NAME_MAX + 1], target[PATH_MAX];
        size_t length = strcspn(name, "/");
        if (length > NAME_MAX)
            return -ENAMETOOLONG;
        *(char *)mempcpy(component, name, length) = 0;
        name += length;
        error = enter(place, component);
        if (error || !S_ISLNK(place->status.st_mode) || !(*name || follows_last))
            continue;
        if (++*links > MAX_LINKS)
            return -ELOOP;
        if ((error = read_link(place, target)) == 1) {
            error = 0;
            if (stat(place->path, &place->status))
                place->status.st_mode = 0;
        } else if (!error) {
            drop_last(place->path);
            if (!(error = look_up(place)))
                error = walk(target, true, links, place);
        }
    }
    return error;
}

int resolve_name(int folder, const char *name, int flags, struct place *place) {
    int links = 0, error;
    place->kernel_agrees = true;
    place->ends_in_dots = false;
    if (!*name && !(flags & AT_EMPTY_PATH))
        return -ENOENT;
    place->must_be_folder = *name && name[strlen(name) - 1] == '/';
    if (*name != '/' && (error = start_at_descriptor(folder, place)))
        return error;
    if ((error = walk(name, !(flags & AT_SYMLINK_NOFOLLOW), &links, place)))
        return error;
    bool is_other = place->status.st_mode && !S_ISDIR(place->status.st_mode);
    return place->must_be_folder && is_other ? -ENOTDIR : 0;
}

int resolve(int folder, uint64_t address, int flags, struct place *place) {
    char name[PATH_MAX];
    int error = read_name(address, name);
    return error ? error : resolve_name(folder, name, flags, place);
}
