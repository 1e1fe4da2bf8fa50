/* Adding, removing and renaming entries. */
#include "view.h"

/* A call on a folder such as /proc is the kernel's, if the kernel would find the same folder. */
static long in_system_folder(const struct place *place) {
    if (!place->kernel_agrees)
        refuse("cannot change %s by a path that exists only in the private view", place->path);
    return RUN_IN_KERNEL;
}

/* A final slash would make the walk follow a link that is itself the entry. */
static int resolve_entry(int folder, uint64_t address, struct place *place) {
    char name[PATH_MAX];
    int error = read_name(address, name);
    if (error)
        return error;
    size_t whole = strlen(name), length = whole;
    while (length > 1 && name[length - 1] == '/')
        name[--length] = 0;
    error = resolve_name(folder, name, AT_SYMLINK_NOFOLLOW, place);
    place->must_be_folder = length < whole;
    return error;
}

static bool lacks_folder(const struct place *place, mode_t mode) {
    return place->must_be_folder && !S_ISDIR(mode);
}

long handle_create(void) {
    const uint64_t *arguments = caller.arguments;
    int number = caller.number, folder = AT_FDCWD, error;
    bool is_link = number == SYS_symlink || number == SYS_symlinkat;
    bool is_folder = number == SYS_mkdir || number == SYS_mkdirat;
    char target[PATH_MAX];
    if (is_link && (error = read_name(*arguments++, target)))
        return error;
    if (number == SYS_symlinkat || number == SYS_mkdirat || number == SYS_mknodat)
        folder = *arguments++;
    struct place place;
    if ((error = resolve_entry(folder, arguments[0], &place)))
        return error;
    if (place.status.st_mode)
        return -EEXIST;
    if (place.owner == SYSTEM)
        return in_system_folder(&place);
    if ((error = place.must_be_folder && !is_folder ? -ENOENT : prepare_entry(&place)))
        return error;
    mode_t mode = arguments[1] & ~caller.umask;
    act_as_caller(true);
    long result = is_link     ? symlinkat(target, AT(&place))
                  : is_folder ? mkdirat(AT(&place), mode)
                              : mknodat(AT(&place), mode, arguments[2]);
    act_as_caller(false);
    return or_error(result);
}

static int check_empty(const struct place *folder) {
    struct listing *listing = list_folder(folder);
    int error = !listing ? -errno : listing->count > 2 ? -ENOTEMPTY : 0;
    free_listings(listing);
    return error;
}

long handle_remove(void) {
    const uint64_t *arguments = caller.arguments;
    bool is_at = caller.number == SYS_unlinkat;
    bool as_folder = caller.number == SYS_rmdir || (is_at && arguments[2] & AT_REMOVEDIR);
    struct place place;
    int error = resolve_entry(is_at ? (int)arguments[0] : AT_FDCWD, arguments[is_at], &place);
    if (error || place.owner == ABSENT)
        return error ? error : -ENOENT;
    if (place.owner == SYSTEM)
        return in_system_folder(&place);
    if (as_folder && (place.ends_in_dots || !*place.path))
        return -EINVAL;
    if ((error = prepare_entry(&place)))
        return error;
    if (as_folder != S_ISDIR(place.status.st_mode) || lacks_folder(&place, place.status.st_mode))
        return S_ISDIR(place.status.st_mode) ? -EISDIR : -ENOTDIR;
    if (as_folder && (error = check_empty(&place)))
        return error;
    if (place.covers_users)
        hide(place.path);
    if (!place.has_private)
        return 0;
    return or_error(unlinkat(view.files, relative(place.path), as_folder ? AT_REMOVEDIR : 0));
}

static int resolve_both(int source_flags, struct place *from, struct place *to) {
    const uint64_t *arguments = caller.arguments;
    bool is_at = caller.number != SYS_rename && caller.number != SYS_link;
    int folder = is_at ? (int)arguments[0] : AT_FDCWD;
    int error = source_flags == AT_SYMLINK_NOFOLLOW
                    ? resolve_entry(folder, arguments[is_at], from)
                    : resolve(folder, arguments[is_at], source_flags, from);
    if (error || from->owner == ABSENT)
        return error ? error : -ENOENT;
    return resolve_entry(is_at ? (int)arguments[2] : AT_FDCWD, arguments[is_at ? 3 : 1], to);
}

static int check_replacement(const struct place *from, const struct place *to, unsigned flags) {
    size_t length = strlen(from->path);
    bool moves_folder = S_ISDIR(from->status.st_mode);
    if (from->ends_in_dots || to->ends_in_dots || !*from->path || !*to->path)
        return -EBUSY;
    if (lacks_folder(from, from->status.st_mode) || lacks_folder(to, from->status.st_mode))
        return -ENOTDIR;
    if (!strncmp(from->path, to->path, length) && to->path[length] == '/')
        return -EINVAL;
    if (to->owner == ABSENT)
        return flags & RENAME_EXCHANGE ? -ENOENT : 0;
    if (flags & RENAME_NOREPLACE)
        return -EEXIST;
    if (flags & RENAME_EXCHANGE || !strcmp(from->path, to->path))
        return 0;
    if (moves_folder != S_ISDIR(to->status.st_mode))
        return moves_folder ? -ENOTDIR : -EISDIR;
    return moves_folder ? check_empty(to) : 0;
}

long handle_rename(void) {
    struct place from, to;
    unsigned flags = caller.number == SYS_renameat2 ? caller.arguments[4] : 0;
    int error = resolve_both(AT_SYMLINK_NOFOLLOW, &from, &to);
    if (error)
        return error;
    if (from.owner == SYSTEM || to.owner == SYSTEM)
        return from.owner != to.owner ? -EXDEV : in_system_folder(to.kernel_agrees ? &from : &to);
    if ((error = check_replacement(&from, &to, flags)) || (error = prepare_entry(&from)) ||
        (error = prepare_entry(&to)))
        return error;
    if (from.status.st_ino == to.status.st_ino && from.status.st_dev == to.status.st_dev)
        return 0;
    refuse_if_locked(&from);
    make_private(&from, true);
    if (flags & RENAME_EXCHANGE)
        make_private(&to, true);
    if (renameat2(view.files, relative(from.path), view.files, relative(to.path), flags))
        return -errno;
    if (from.covers_users)
        hide(from.path);
    if (to.covers_users)
        hide(to.path);
    return 0;
}

long handle_link(void) {
    struct place from, to;
    int flags = caller.number == SYS_linkat ? caller.arguments[4] : 0;
    int follows = flags & AT_SYMLINK_FOLLOW ? 0 : AT_SYMLINK_NOFOLLOW;
    int error = resolve_both(follows | (flags & AT_EMPTY_PATH), &from, &to);
    if (error)
        return error;
    if (to.status.st_mode)
        return -EEXIST;
    if (to.owner == SYSTEM)
        return from.owner == SYSTEM ? in_system_folder(&to) : -EXDEV;
    /* Of what is not in the view, only a file that was made with no name may get one there. */
    if (from.owner == SYSTEM && from.status.st_nlink)
        return -EXDEV;
    if ((error = S_ISDIR(from.status.st_mode) ? -EPERM : prepare_entry(&to)))
        return error;
    refuse_if_locked(&from);
    make_private(&from, true);
    return or_error(linkat(AT(&from), AT(&to), from.owner == SYSTEM ? AT_SYMLINK_FOLLOW : 0));
}
