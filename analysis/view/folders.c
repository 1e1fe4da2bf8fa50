/* Listing a folder of the view, and working in one that the kernel does not know. */
#include <dirent.h>
#include <stddef.h>

#include "view.h"

static bool any_working_folder;

static bool add_entries(struct listing *listing, const struct place *folder, enum owner owner) {
    struct place side = *folder, child;
    side.owner = owner;
    DIR *stream = fdopendir(openat(AT(&side), O_RDONLY | O_DIRECTORY));
    if (!stream)
        return false;
    for (struct dirent *entry; (entry = readdir(stream));) {
        strcpy(child.path, folder->path);
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) {
            if (owner != folder->owner)
                continue;
        } else if (!join(child.path, entry->d_name) && !look_up(&child) &&
                   (child.owner == SYSTEM ? USERS : child.owner) != owner) {
            continue;
        }
        if (!(listing->count & (listing->count - 1)))
            listing->entries =
                resize(listing->entries, (2 * listing->count + 1) * sizeof *listing->entries);
        listing->entries[listing->count++] =
            (struct entry){strdup(entry->d_name), entry->d_ino, entry->d_type};
    }
    closedir(stream);
    return true;
}

static int by_name(const void *one, const void *other) {
    return strcmp(((const struct entry *)one)->name, ((const struct entry *)other)->name);
}

/* Sorted, since the order of the private entries would differ from one view to the next. */
struct listing *list_folder(const struct place *folder) {
    struct listing *listing = resize(NULL, sizeof *listing);
    *listing = (struct listing){0};
    if ((folder->owner == USERS && !add_entries(listing, folder, USERS)) ||
        (folder->has_private && !add_entries(listing, folder, PRIVATE))) {
        free_listings(listing);
        return NULL;
    }
    if (listing->count)
        qsort(listing->entries, listing->count, sizeof *listing->entries, by_name);
    return listing;
}

void free_listings(struct listing *listing) {
    for (struct listing *next; listing; listing = next) {
        next = listing->next;
        for (size_t i = 0; i < listing->count; i++)
            free(listing->entries[i].name);
        free(listing->entries);
        free(listing);
    }
}

/* Forgets those of descriptors that were closed, and that of `rewound`. */
static void forget_listings(int rewound) {
    struct process *process = find_process(caller.pid);
    if (!process)
        return;
    for (struct listing **link = &process->listings, *listing; (listing = *link);) {
        struct stat opened;
        if (listing->descriptor != rewound &&
            !stat(descriptor_link(listing->descriptor), &opened) &&
            opened.st_ino == listing->inode) {
            link = &listing->next;
            continue;
        }
        *link = listing->next;
        listing->next = NULL;
        free_listings(listing);
    }
}

void forget_closed_listings(void) { forget_listings(-1); }

long handle_rewind(void) {
    if (caller.arguments[2] == SEEK_SET)
        forget_listings(caller.arguments[0]);
    return RUN_IN_KERNEL;
}

static long send_entries(struct listing *listing, uint64_t address, size_t room) {
    static _Alignas(struct dirent64) char records[1 << 15];
    size_t used = 0;
    room = room < sizeof records ? room : sizeof records;
    for (; listing->position < listing->count; listing->position++) {
        const struct entry *entry = &listing->entries[listing->position];
        size_t size = (offsetof(struct dirent64, d_name) + strlen(entry->name) + 8) & ~7;
        if (used + size > room)
            break;
        struct dirent64 record = {entry->inode, listing->position + 1, size, entry->type, {0}};
        strcpy(record.d_name, entry->name);
        memcpy(records + used, &record, size);
        used += size;
    }
    if (!used && listing->position < listing->count)
        return -EINVAL;
    return write_memory(address, records, used) ? -EFAULT : (long)used;
}

long handle_getdents(void) {
    int descriptor = caller.arguments[0];
    struct place folder;
    struct stat opened;
    if (resolve_name(descriptor, "", AT_EMPTY_PATH, &folder) || folder.owner == SYSTEM ||
        !S_ISDIR(folder.status.st_mode) || stat(descriptor_link(descriptor), &opened))
        return RUN_IN_KERNEL;
    /* Even a folder with no private entry is listed here: it may get one before the last call. */
    forget_closed_listings();
    struct process *process = record_process(caller.pid);
    struct listing *listing = process->listings;
    while (listing && listing->descriptor != descriptor)
        listing = listing->next;
    if (!listing) {
        if (!(listing = list_folder(&folder)))
            return -errno;
        listing->descriptor = descriptor;
        listing->inode = opened.st_ino;
        listing->next = process->listings;
        process->listings = listing;
    }
    return send_entries(listing, caller.arguments[1], (unsigned)caller.arguments[2]);
}

/* What a process has for a folder when the kernel's is right. It is no path. */
static const char AS_KERNEL[] = "kernel";

const char *working_folder(void) {
    const struct process *process = find_process(caller.pid);
    /* A forebear that has moved since the fork has left its children a record of their own. */
    for (pid_t pid = caller.pid; any_working_folder && !(process && process->folder);) {
        if ((pid = parent_of(pid)) <= 1 || pid == getpid())
            break;
        process = find_process(pid);
    }
    return process && process->folder && strcmp(process->folder, AS_KERNEL) ? process->folder
                                                                            : NULL;
}

static void inherit_working_folder(pid_t child) {
    const char *folder = working_folder();
    struct process *process = record_process(child);
    if (!process->folder)
        process->folder = strdup(folder ? folder : AS_KERNEL);
}

void pass_on_working_folder(void) {
    if (any_working_folder)
        each_child(caller.pid, inherit_working_folder);
}

long handle_chdir(void) {
    struct place place;
    bool by_name = caller.number == SYS_chdir;
    int error = by_name ? resolve(AT_FDCWD, caller.arguments[0], 0, &place)
                        : resolve_name(caller.arguments[0], "", AT_EMPTY_PATH, &place);
    if (error || !place.status.st_mode)
        return error ? error : -ENOENT;
    if ((error = S_ISDIR(place.status.st_mode) ? check_access(&place, X_OK) : -ENOTDIR))
        return error;
    bool kernel_follows = place.kernel_agrees || !by_name;
    const struct process *known = find_process(caller.pid);
    bool may_be_closed = known && known->memory >= 0;
    any_working_folder |= !kernel_follows;
    if (any_working_folder || may_be_closed) {
        pass_on_working_folder();
        struct process *process = record_process(caller.pid);
        free(process->folder);
        process->folder = strdup(kernel_follows && !may_be_closed ? AS_KERNEL : place.path);
    }
    return kernel_follows ? RUN_IN_KERNEL : 0;
}

long handle_getcwd(void) {
    struct place here;
    if (resolve_name(AT_FDCWD, "", AT_EMPTY_PATH, &here) || here.kernel_agrees)
        return RUN_IN_KERNEL;
    const char *path = *here.path ? here.path : "/";
    size_t size = strlen(path) + 1;
    if (size > caller.arguments[1])
        return -ERANGE;
    return write_memory(caller.arguments[0], path, size) ? -EFAULT : (long)size;
}
