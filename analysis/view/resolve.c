/* Following a name through the view, one component at a time, as the kernel would. */
#include <ctype.h>

#include "view.h"

enum { MAX_LINKS = 40 };

static int start_at(const char *path, struct place *place) {
    const char *shown = behind_private(path);
    place->kernel_agrees &= !shown;
    strcpy(place->path, shown ? shown : strcmp(path, "/") ? path : "");
    if (*place->path)
        return look_up(place);
    /* Nearly every name starts here. */
    place->owner = USERS;
    place->covers_users = place->has_private = place->has_marks = true;
    place->has_own_attributes = place->is_nameless = false;
    return or_error(stat("/", &place->status));
}

/* Where a link under /proc/PID leads. False if that has no name in the view, or if the command
 * could write to it when it started, as with its standard output. */
static bool read_open_link(const char *link, const struct stat *opened, char target[PATH_MAX]) {
    struct stat own, named;
    ssize_t size = readlink(link, target, PATH_MAX - 1);
    target[size > 0 ? size : 0] = 0;
    if (*target != '/' || lstat(target, &named) || !is_same_file(opened, &named))
        return false;
    if (S_ISDIR(named.st_mode) || behind_private(target) || lstat(link, &own))
        return true;
    bool is_descriptor = (own.st_mode & 0777) != 0777;
    return !is_descriptor || !(own.st_mode & S_IWUSR);
}

/* What is open keeps its identity, whatever has become of the name that it was opened by. */
static int start_at_open(const char *link, struct place *place) {
    char target[PATH_MAX];
    if (stat(link, &place->status))
        return -errno;
    int copy = find_copy(&place->status);
    if (copy >= 0) {
        place->kernel_agrees = false;
        return start_at_open(own_link(copy), place);
    }
    if (read_open_link(link, &place->status, target))
        return start_at(target, place);
    if (S_ISDIR(place->status.st_mode) && place->status.st_nlink && !strstr(target, " (deleted)"))
        refuse("cannot find the path of a folder that process %d uses, so its writes there "
               "cannot be kept private",
               caller_pid());
    memmove(place->path, link, strlen(link) + 1);
    place->owner = SYSTEM;
    place->is_nameless = true;
    place->covers_users = place->has_private = place->has_own_attributes = false;
    return 0;
}

static int start_at_descriptor(int descriptor, struct place *place) {
    int folder = descriptor == AT_FDCWD ? working_folder(caller.tid) : AT_FDCWD;
    if (folder != AT_FDCWD) {
        struct stat ours, kernels;
        char link[32];
        sprintf(link, "/proc/%d/cwd", caller.tid);
        place->kernel_agrees &=
            !fstat(folder, &ours) && !stat(link, &kernels) && is_same_file(&ours, &kernels);
    }
    int error = start_at_open(descriptor_link(descriptor), place);
    if ((error == -EACCES || error == -EPERM) && access(descriptor_link(descriptor), F_OK))
        refuse("process %d has changed its user or is not dumpable, so bento cannot see its "
               "files: that takes CAP_SYS_PTRACE (in Docker, --cap-add=SYS_PTRACE)",
               caller_pid());
    return error == -ENOENT ? -EBADF : error;
}

const char *true_link(const struct place *link) {
    const char *rest = under(link->path, "/proc");
    if (!rest || strcmp(last_name(link->path), "cwd"))
        return NULL;
    int folder = working_folder(atoi(rest + 1));
    return folder == AT_FDCWD ? NULL : own_link(folder);
}

static int follow_process_link(struct place *link) {
    const char *other = true_link(link);
    link->kernel_agrees &= !other;
    return start_at_open(other ? other : link->path, link);
}

static int read_link(const struct place *link, char target[PATH_MAX]) {
    if (!strcmp(link->path, "/proc/self")) {
        sprintf(target, "%d", caller_pid());
    } else if (!strcmp(link->path, "/proc/thread-self")) {
        sprintf(target, "%d/task/%d", caller_pid(), caller.tid);
    } else {
        ssize_t size = link->owner == PRIVATE ? readlinkat(AT(link->path), target, PATH_MAX - 1)
                                              : readlink(link->path, target, PATH_MAX - 1);
        if (size < 0)
            return -errno;
        target[size] = 0;
    }
    return 0;
}

static int enter_removed_folder(struct place *place) {
    if (place->final_dots == 2) {
        int above = for_this_call(open(strcat(place->path, "/.."), O_PATH));
        return start_at_open(own_link(above), place);
    }
    if (!place->final_dots) {
        place->owner = ABSENT;
        place->status = (struct stat){0};
    }
    return 0;
}

static int enter(struct place *place, const char *name) {
    int error;
    if (!S_ISDIR(place->status.st_mode))
        return place->status.st_mode ? -ENOTDIR : -ENOENT;
    if (caller.is_other_user && place->owner != SYSTEM && (error = check_access(place, X_OK)))
        return error;
    if (view.pins & PIN_PID && !strcmp(place->path, "/proc") && atoi(name) >= FIRST_PINNED_PID)
        abandon_pin("pid");
    place->final_dots = !strcmp(name, ".") ? 1 : !strcmp(name, "..") ? 2 : 0;
    if (place->is_nameless)
        return enter_removed_folder(place);
    return place->final_dots == 2 ? ascend(place) : place->final_dots ? 0 : descend(place, name);
}

/* Most names lead through the user's folders, and the kernel can check that in one go. Returns
 * what is left of an absolute name, or NULL. */
static char *skip_users_folders(char *name, struct place *place) {
    char *slash = strrchr(name, '/');
    if (slash == name || caller.is_other_user || strstr(name, "/.") || strstr(name, "//") ||
        !slash[1])
        return NULL;
    *(char *)mempcpy(place->path, name, slash - name) = 0;
    return look_up_plain_folder(place) ? slash : NULL;
}

/* `flags` are for the last component, and `is_last` says that this name holds it. */
static int walk(char *name, int flags, bool is_last, int *links, struct place *place) {
    int error = 0;
    if (*name == '/') {
        const char *shown = behind_private(name);
        place->kernel_agrees &= !shown;
        name += shown ? shown - name : 0;
        char *rest = skip_users_folders(name, place);
        error = rest ? 0 : start_at("/", place);
        name = rest ? rest : name;
    }
    for (name += strspn(name, "/"); !error && *name;) {
        char *component = name, *end = strchrnul(name, '/'), target[PATH_MAX];
        name = end + strspn(end, "/");
        bool is_final = is_last && !*name;
        place->must_be_folder |= is_final && *end;
        *end = 0;
        if ((error = enter(place, component)))
            break;
        if (is_final && flags & TO_CREATE && place->must_be_folder && !place->final_dots)
            return -EISDIR;
        bool stays = flags & AS_ENTRY || (flags & AT_SYMLINK_NOFOLLOW && !place->must_be_folder);
        if (!S_ISLNK(place->status.st_mode) || (is_final && stays))
            continue;
        if (++*links > MAX_LINKS)
            return -ELOOP;
        if (under(place->path, "/proc") && isdigit(place->path[strlen("/proc/")]))
            error = follow_process_link(place);
        else if (!(error = read_link(place, target)) && !(error = ascend(place)))
            error = walk(target, flags, is_final, links, place);
    }
    return error;
}

int resolve_name(int folder, const char *name, int flags, struct place *place) {
    int links = 0, error;
    place->kernel_agrees = true;
    place->must_be_folder = false;
    place->final_dots = 0;
    if (!*name && !(flags & AT_EMPTY_PATH))
        return -ENOENT;
    if (*name != '/' && (error = start_at_descriptor(folder, place)))
        return error;
    if ((error = walk(strdupa(name), flags, true, &links, place)))
        return error;
    bool is_other = place->status.st_mode && !S_ISDIR(place->status.st_mode);
    return place->must_be_folder && is_other && !(flags & AS_ENTRY) ? -ENOTDIR : 0;
}

int resolve(int folder, uint64_t address, int flags, struct place *place) {
    char name[PATH_MAX];
    int error = read_name(address, name);
    return error ? error : resolve_name(folder, name, flags, place);
}

int resolve_descriptor(int descriptor, struct place *place) {
    return resolve_name(descriptor, "", AT_EMPTY_PATH, place);
}

int resolve_subject(struct place *place) {
    int flags = lookup_flags(&caller.call), folder = ARGUMENT(FOLDER), error;
    enum syscall_effect effect = effect_of(&caller.call);
    if (effect == EFFECT_READLINK)
        flags |= AT_EMPTY_PATH;
    if (!HAS_ARGUMENT(PATH))
        error = (int)ARGUMENT(FD) < 0 ? -EBADF : resolve_descriptor(ARGUMENT(FD), place);
    else if (!ARGUMENT(PATH) && (flags & AT_EMPTY_PATH || (effect == EFFECT_UTIME && folder >= 0)))
        error = resolve_descriptor(folder, place);
    else
        error = resolve(folder, ARGUMENT(PATH), flags, place);
    return error ? error : place->status.st_mode ? 0 : -ENOENT;
}
