/* Listing a folder of the view, and working in one that the kernel does not know. */
#include <dirent.h>
#include <stddef.h>

#include "view.h"

static bool any_working_folder, any_listing;

static bool add_entries(struct listing *listing, const struct place *folder, enum owner owner) {
    struct place child;
    const int flags = O_RDONLY | O_DIRECTORY;
    DIR *stream =
        owner == USERS
            ? opendir(*folder->path ? folder->path : "/")
            : fdopendir(open_beneath(store_of(folder->path)->files, folder->path, flags, 0));
    if (!stream)
        return false;
    for (struct dirent *entry; (entry = readdir(stream));) {
        child = *folder;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) {
            if (owner != folder->owner)
                continue;
        } else if (!strncmp(entry->d_name, SCRATCH_PREFIX, strlen(SCRATCH_PREFIX)) ||
                   (!descend(&child, entry->d_name) &&
                    (child.owner == SYSTEM ? USERS : child.owner) != owner)) {
            continue;
        }
        if (!(listing->count & (listing->count - 1)))
            listing->entries =
                resize(listing->entries, (2 * listing->count + 1) * sizeof *listing->entries);
        listing->entries[listing->count++] =
            (struct listed){strdup(entry->d_name), entry->d_ino, entry->d_type};
    }
    closedir(stream);
    return true;
}

static int by_name(const void *one, const void *other) {
    return strcmp(((const struct listed *)one)->name, ((const struct listed *)other)->name);
}

/* Sorted, since the order of the private entries would differ from one view to the next. */
struct listing *list_folder(const struct place *folder) {
    struct listing *listing = resize(NULL, sizeof *listing);
    *listing = (struct listing){0};
    /* The first pass may make a file private, if another of its names is. */
    struct place now = *folder;
    if ((folder->owner == USERS && !add_entries(listing, folder, USERS)) || look_up(&now) ||
        (now.has_private && !add_entries(listing, &now, PRIVATE))) {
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

static bool is_listed(const struct listing *listing, const struct stat *opened) {
    struct stat copy;
    return is_same_file(opened, &listing->opened) ||
           (!fstat(find_copy(&listing->opened), &copy) && is_same_file(opened, &copy));
}

/* Forgets those of descriptors that were closed, and that of `rewound`. */
static void forget_listings(int rewound) {
    struct process *process = any_listing ? find_process(caller_pid()) : NULL;
    if (!process)
        return;
    for (struct listing **link = &process->listings, *listing; (listing = *link);) {
        struct stat opened;
        if (listing->descriptor != rewound &&
            !stat(descriptor_link(listing->descriptor), &opened) && is_listed(listing, &opened)) {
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
    forget_listings(ARGUMENT(FD));
    return RUN_IN_KERNEL;
}

static long send_entries(struct listing *listing, uint64_t address, size_t room) {
    static _Alignas(struct dirent64) char records[1 << 15];
    size_t used = 0;
    room = room < sizeof records ? room : sizeof records;
    for (; listing->position < listing->count; listing->position++) {
        const struct listed *entry = &listing->entries[listing->position];
        size_t size = (offsetof(struct dirent64, d_name) + strlen(entry->name) + 8) & ~7;
        if (used + size > room)
            break;
        struct dirent64 record = {entry->inode, listing->position + 1, size, entry->type, {0}};
        strcpy(record.d_name, entry->name);
        memcpy(records + used, &record, size);
        if (caller.call.number == SYS_getdents) { /* whose records end with the type */
            strcpy(records + used + offsetof(struct dirent64, d_type), entry->name);
            records[used + size - 1] = entry->type;
        }
        used += size;
    }
    if (!used && listing->position < listing->count)
        return -EINVAL;
    return write_memory(address, records, used) ? -EFAULT : (long)used;
}

long handle_getdents(void) {
    int descriptor = ARGUMENT(FD);
    struct place folder;
    struct stat opened;
    if (descriptor < 0 || resolve_descriptor(descriptor, &folder))
        return RUN_IN_KERNEL;
    if (folder.is_nameless && S_ISDIR(folder.status.st_mode))
        return -ENOENT;
    if (folder.owner == SYSTEM || !S_ISDIR(folder.status.st_mode) ||
        stat(descriptor_link(descriptor), &opened))
        return RUN_IN_KERNEL;
    /* Even a folder with no private entry is listed here: it may get one before the last call. */
    forget_closed_listings();
    struct process *process = record_process(caller_pid());
    struct listing *listing = process->listings;
    while (listing && listing->descriptor != descriptor)
        listing = listing->next;
    if (!listing) {
        if (!(listing = list_folder(&folder)))
            return -errno;
        listing->descriptor = descriptor;
        listing->opened = opened;
        any_listing = true;
        listing->next = process->listings;
        process->listings = listing;
    }
    return send_entries(listing, ARGUMENT(DATA), (unsigned)ARGUMENT(SIZE));
}

int working_folder(pid_t tid) {
    if (!any_working_folder)
        return AT_FDCWD;
    /* A forebear that has moved since the fork has left its children a record of their own. */
    for (pid_t pid = process_of(tid); pid > 1 && pid != getpid(); pid = parent_of(pid)) {
        const struct process *process = find_process(pid);
        if (process && process->folder != -1)
            return process->folder;
    }
    return AT_FDCWD;
}

static void inherit_working_folder(pid_t child) {
    int folder = working_folder(caller.tid);
    struct process *process = record_process(child);
    if (process->folder == -1)
        process->folder = folder == AT_FDCWD ? folder : dup(folder);
}

void pass_on_working_folder(void) {
    struct process *process = any_working_folder ? find_process(caller_pid()) : NULL;
    if (process && process->has_forked) {
        process->has_forked = false;
        each_child(process->pid, inherit_working_folder);
    }
}

/* NULL says that the kernel's is right. */
void set_working_folder(const struct place *folder) {
    int descriptor = folder ? open(handle_of(folder), O_PATH) : AT_FDCWD;
    if (!(any_working_folder |= folder != NULL))
        return;
    pass_on_working_folder();
    struct process *process = record_process(caller_pid());
    close(process->folder);
    process->folder = descriptor;
}

long handle_chdir(void) {
    struct place place;
    int error = resolve_subject(&place);
    if (error || (error = S_ISDIR(place.status.st_mode) ? check_access(&place, X_OK) : -ENOTDIR))
        return error;
    bool kernel_follows = place.kernel_agrees || !HAS_ARGUMENT(PATH);
    const struct process *known = find_process(caller_pid());
    bool may_be_closed = known && known->memory >= 0;
    set_working_folder(kernel_follows && !may_be_closed ? NULL : &place);
    return kernel_follows ? RUN_IN_KERNEL : 0;
}

long handle_getcwd(void) {
    struct place here;
    if (resolve_descriptor(AT_FDCWD, &here) || here.kernel_agrees)
        return RUN_IN_KERNEL;
    if (here.is_nameless)
        return -ENOENT;
    const char *path = *here.path ? here.path : "/";
    size_t size = strlen(path) + 1;
    if (size > ARGUMENT(SIZE))
        return -ERANGE;
    return write_memory(ARGUMENT(DATA), path, size) ? -EFAULT : (long)size;
}
