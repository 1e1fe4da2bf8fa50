/* Adding, removing and renaming entries. Errors come in the kernel's order. */
#include "view.h"

/* A call on a folder such as /proc is the kernel's, if the kernel would find the same folder. */
static long in_system_folder(const struct place *place) {
    if (!place->kernel_agrees)
        refuse("cannot change %s by a path that exists only in the private view", place->path);
    return RUN_IN_KERNEL;
}

static long or_no_room(long result, const struct place *place) {
    if (result < 0 && errno == ENOSPC)
        refuse_for_room(place->path);
    return or_error(result);
}

long handle_create(void) {
    enum syscall_effect effect = effect_of(&caller.call);
    char target[PATH_MAX];
    struct place place;
    int error = effect != EFFECT_SYMLINK ? 0 : read_name(ARGUMENT(TARGET), target);
    if (error || (error = resolve(ARGUMENT(FOLDER), ARGUMENT(PATH), AS_ENTRY, &place)))
        return error;
    if (place.status.st_mode)
        return -EEXIST;
    if (place.owner == SYSTEM)
        return in_system_folder(&place);
    if ((error = place.must_be_folder && effect != EFFECT_MKDIR ? -ENOENT : check_entry(&place)))
        return error;
    mode_t mode = ARGUMENT(MODE) & ~caller_umask();
    int folder = folder_beneath(store_of(place.path)->files, place.path);
    const char *name = last_name(place.path);
    act_as_caller(true);
    long result = effect == EFFECT_SYMLINK ? symlinkat(target, folder, name)
                  : effect == EFFECT_MKDIR ? mkdirat(folder, name, mode)
                                           : mknodat(folder, name, mode, ARGUMENT(DEVICE));
    act_as_caller(false);
    return or_no_room(result, &place);
}

static int check_empty(const struct place *folder) {
    struct listing *listing = list_folder(folder);
    int error = !listing ? -errno : listing->count > 2 ? -ENOTEMPTY : 0;
    free_listings(listing);
    return error;
}

/* What is open, or has other names, lives on without this one, and must be seen to have lost it. */
static void prepare_to_lose_name(struct place *place) {
    const struct stat *status = &place->status;
    if (place->owner == USERS &&
        (S_ISDIR(status->st_mode) ||
         ((S_ISLNK(status->st_mode) || (S_ISREG(status->st_mode) && !access(place->path, R_OK))) &&
          (status->st_nlink > 1 || is_open_in_caller(status)))))
        make_private(place, true);
}

long handle_remove(void) {
    bool as_folder = effect_of(&caller.call) == EFFECT_RMDIR || ARGUMENT(AT_FLAGS) & AT_REMOVEDIR;
    struct place place;
    int error = ARGUMENT(AT_FLAGS) & (unsigned)~AT_REMOVEDIR ? -EINVAL : 0;
    if (error || (error = resolve(ARGUMENT(FOLDER), ARGUMENT(PATH), AS_ENTRY, &place)))
        return error;
    if (place.final_dots || !*place.path)
        return !as_folder ? -EISDIR : (int[]){-EBUSY, -EINVAL, -ENOTEMPTY}[place.final_dots];
    if (place.owner == SYSTEM)
        return in_system_folder(&place);
    if ((error = place.owner == ABSENT ? -ENOENT : check_entry(&place)))
        return error;
    bool is_folder = S_ISDIR(place.status.st_mode);
    if (as_folder != is_folder || (place.must_be_folder && !is_folder))
        return is_folder ? -EISDIR : -ENOTDIR;
    if (as_folder && (error = check_empty(&place)))
        return error;
    prepare_to_lose_name(&place);
    if (place.covers_users)
        hide(place.path);
    return place.has_private ? or_error(unlinkat(AT(place.path), as_folder ? AT_REMOVEDIR : 0)) : 0;
}

/* Whether the folders that hold them are on one file system. */
static bool are_neighbours(const struct place *one, const struct place *other) {
    struct place homes[2] = {*one, *other};
    for (struct place *home = homes; home < homes + 2; home++) {
        if (home->is_nameless || home->final_dots)
            return true;
        ascend(home);
        find_home(home, home);
    }
    return homes[0].status.st_dev == homes[1].status.st_dev &&
           (one->owner == SYSTEM) == (other->owner == SYSTEM);
}

static bool holds(const struct place *folder, const struct place *place) {
    const char *rest = under(place->path, folder->path);
    return rest && *rest;
}

static int check_names(const struct place *from, const struct place *to, unsigned flags) {
    bool exchanges = flags & RENAME_EXCHANGE;
    if (from->final_dots || !*from->path)
        return -EBUSY;
    if (to->final_dots || !*to->path)
        return flags & RENAME_NOREPLACE ? -EEXIST : -EBUSY;
    if (from->owner == ABSENT || to->is_nameless || (exchanges && to->owner == ABSENT))
        return -ENOENT;
    if (flags & RENAME_NOREPLACE && to->owner != ABSENT)
        return -EEXIST;
    if ((from->must_be_folder && !S_ISDIR(from->status.st_mode)) ||
        (to->must_be_folder && !S_ISDIR((exchanges ? to : from)->status.st_mode)))
        return -ENOTDIR;
    return holds(from, to) ? -EINVAL : !holds(to, from) ? 0 : exchanges ? -EINVAL : -ENOTEMPTY;
}

static int check_replacement(const struct place *from, const struct place *to) {
    bool moves_folder = S_ISDIR(from->status.st_mode);
    if (moves_folder != S_ISDIR(to->status.st_mode))
        return moves_folder ? -ENOTDIR : -EISDIR;
    return moves_folder ? check_empty(to) : 0;
}

long handle_rename(void) {
    struct place from, to;
    unsigned flags = ARGUMENT(FLAGS);
    int error = flags & RENAME_EXCHANGE && flags != RENAME_EXCHANGE ? -EINVAL : 0;
    if (error || (error = resolve(ARGUMENT(FOLDER), ARGUMENT(PATH), AS_ENTRY, &from)) ||
        (error = resolve(ARGUMENT(FOLDER2), ARGUMENT(PATH2), AS_ENTRY, &to)) ||
        (error = are_neighbours(&from, &to) ? 0 : -EXDEV))
        return error;
    if (from.owner == SYSTEM && to.owner == SYSTEM && !from.final_dots && !to.final_dots)
        return in_system_folder(to.kernel_agrees ? &from : &to);
    if ((error = check_names(&from, &to, flags)) || is_same_file(&from.status, &to.status) ||
        (error = check_entry(&from)) || (error = check_entry(&to)))
        return error;
    if (to.owner != ABSENT && !(flags & RENAME_EXCHANGE) && (error = check_replacement(&from, &to)))
        return error;
    refuse_if_locked(&from);
    make_private(&from, true);
    look_up(&to); /* it may be another name of a file that was just copied */
    if (flags & RENAME_EXCHANGE)
        make_private(&to, true);
    else
        prepare_to_lose_name(&to);
    if ((error = or_no_room(renameat2(AT(from.path), AT(to.path), flags), &to)))
        return error;
    if (from.covers_users)
        hide(from.path);
    if (to.covers_users)
        hide(to.path);
    return 0;
}

long handle_link(void) {
    struct place from, to;
    int error = resolve_subject(&from);
    if (error || (error = resolve(ARGUMENT(FOLDER2), ARGUMENT(PATH2), AS_ENTRY, &to)))
        return error;
    if (to.status.st_mode)
        return -EEXIST;
    if (to.must_be_folder || to.is_nameless)
        return -ENOENT;
    if (from.is_nameless ? !is_changeable(&from) : !are_neighbours(&from, &to))
        return -EXDEV;
    if (to.owner == SYSTEM)
        return from.owner != SYSTEM ? -EXDEV : in_system_folder(to.kernel_agrees ? &from : &to);
    if ((error = check_entry(&to)) || (error = S_ISDIR(from.status.st_mode) ? -EPERM : 0))
        return error;
    refuse_if_locked(&from);
    make_private(&from, true);
    return or_no_room(linkat(AT_FDCWD, handle_of(&from), AT(to.path), AT_SYMLINK_FOLLOW), &to);
}
