/* Finding the files that a call names, and recording its changes to folders and attributes. */
#include <linux/fs.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "watched.h"

/* A path of the caller's, in the form that leads this thread to the same place. */
struct local_path {
    int folder;
    char text[MAX_PATH + 64];
};

static char *append_proc(char *to, int32_t tid) {
    to = append_text(to, "/proc/");
    return tid ? append_number(to, tid) : append_text(to, "thread-self");
}

void descriptor_link(char to[64], int32_t tid, int descriptor) {
    if (descriptor == AT_FDCWD)
        append_text(append_proc(to, tid), "/cwd");
    else
        append_number(append_text(append_proc(to, tid), "/fd/"), (unsigned)descriptor);
}

size_t descriptor_path(char to[MAX_PATH], int32_t tid, int descriptor) {
    char link[64];
    descriptor_link(link, tid, descriptor);
    long length = KERNEL(SYS_readlink, link, to, MAX_PATH - 1);
    to[length = length < 0 ? 0 : length] = 0;
    return length;
}

bool stat_descriptor(const struct watched *watched, int descriptor, struct stat *status) {
    char link[64];
    if (!watched->tid && descriptor != AT_FDCWD)
        return !KERNEL(SYS_fstat, descriptor, status);
    descriptor_link(link, watched->tid, descriptor);
    return !KERNEL(SYS_stat, link, status);
}

void name_descriptor(const struct watched *watched, int descriptor, struct file_place *place) {
    static const char gone[] = " (deleted)";
    struct stat there;
    size_t length = descriptor_path(place->path, watched->tid, descriptor), tail = sizeof gone - 1;
    /* Memory that only looks like a file keeps its name, by which bento knows it. */
    if (length > tail && !memcmp(place->path + length - tail, gone, tail) &&
        !starts_with(place->path, "/memfd:") &&
        (KERNEL(SYS_stat, place->path, &there) || there.st_ino != place->status.st_ino))
        *place->path = 0;
}

bool read_path(struct watched *watched, char to[MAX_PATH], uint64_t from) {
    for (size_t done = 0, piece; done < MAX_PATH; done += piece) {
        piece = least(PAGE_BYTES - (from + done) % PAGE_BYTES, least(MAX_PATH - done, 256));
        if (!read_caller(watched, to + done, from + done, piece))
            return false;
        for (size_t i = done; i < done + piece; i++)
            if (!to[i])
                return true;
    }
    return false;
}

static void localise(const struct watched *watched, int folder, const char *given,
                     struct local_path *local) {
    char *end = local->text;
    local->folder = watched->tid ? AT_FDCWD : folder;
    if (*given != '/' && watched->tid) {
        descriptor_link(end, watched->tid, folder);
        end = append_text(end + strlen(end), "/");
    } else if (*given != '/') {
        end = append_text(end, "./");
    } else if (watched->tid &&
               (starts_with(given, "/proc/self/") || starts_with(given, "/proc/thread-self/"))) {
        end = append_proc(end, watched->tid);
        for (given += sizeof "/proc/"; *given != '/';)
            given++;
    } else if (watched->tid && starts_with(given, "/dev/fd/")) {
        end = append_proc(end, watched->tid);
        given += strlen("/dev");
    }
    for (end = append_text(end, given); end > local->text + 1 && end[-1] == '/';)
        *--end = 0;
}

static bool read_local(struct watched *watched, bool is_second, struct local_path *local) {
    const struct call *call = &watched->call;
    char given[MAX_PATH];
    if (!read_path(watched, given, argument(call, is_second ? ROLE_PATH2 : ROLE_PATH)))
        return false;
    localise(watched, argument(call, is_second ? ROLE_FOLDER2 : ROLE_FOLDER), given, local);
    return true;
}

bool stat_path(struct watched *watched, int flags, struct stat *status) {
    struct local_path local;
    return read_local(watched, false, &local) &&
           !KERNEL(SYS_newfstatat, local.folder, local.text, status, flags);
}

/* The absolute path, with no link in it, and its length; or zero. */
static size_t real_path(char to[MAX_PATH], const struct local_path *local, struct stat *status) {
    long file = KERNEL(SYS_openat, local->folder, local->text, O_PATH);
    if (is_error(file))
        return 0;
    size_t length = descriptor_path(to, 0, file);
    if (status)
        KERNEL(SYS_fstat, file, status);
    KERNEL(SYS_close, file);
    return length;
}

/* The status is all zero if nothing is there. */
static bool find(struct local_path *local, bool follows, struct file_place *place) {
    if (KERNEL(SYS_newfstatat, local->folder, local->text, &place->status, AT_SYMLINK_NOFOLLOW))
        place->status = (struct stat){0};
    if (S_ISDIR(place->status.st_mode) || (follows && S_ISLNK(place->status.st_mode)))
        return real_path(place->path, local, &place->status);
    char *name = local->text + strlen(local->text);
    while (name[-1] != '/')
        name--;
    char first = *name;
    *name = 0;
    size_t length = real_path(place->path, local, NULL);
    *name = first;
    append_text(append_text(place->path + (length > 1 ? length : 0), "/"), name);
    return length;
}

static bool find_descriptor(struct watched *watched, int descriptor, struct file_place *place) {
    if (!stat_descriptor(watched, descriptor, &place->status))
        return false;
    name_descriptor(watched, descriptor, place);
    return true;
}

/* The file that the call acts on, whether it gives a path or a descriptor. */
static bool find_first(struct watched *watched, struct file_place *place) {
    const struct call *call = &watched->call;
    uint64_t path = argument(call, ROLE_PATH);
    struct local_path local;
    char first = 0;
    if (!has_argument(call, ROLE_PATH))
        return find_descriptor(watched, argument(call, ROLE_FD), place);
    if (!path || (read_caller(watched, &first, path, 1) && !first))
        return find_descriptor(watched, argument(call, ROLE_FOLDER), place);
    return read_local(watched, false, &local) &&
           find(&local, !(lookup_flags(call) & AT_SYMLINK_NOFOLLOW), place);
}

void log_plain(struct watched *watched, struct record head) {
    head.site = watched->site;
    end_record(watched, begin_record(watched, head, 0), false);
}

struct record *begin_note(struct watched *watched, struct record head, const struct stat *status,
                          const char *path, size_t size) {
    size_t length = path ? strlen(path) : 0;
    head.site = watched->site;
    struct record *record =
        begin_record(watched, head, sizeof(struct file_note) + length + 1 + size);
    struct file_note *note = note_in(record);
    *note = (struct file_note){identity_in(status), status->st_size, .keeps_path = !path};
    append_text(note->text, path ? path : "");
    return record;
}

void log_note(struct watched *watched, struct record head, const struct file_place *place,
              const char *second_path) {
    struct record *record =
        begin_note(watched, head, &place->status, place->path, strlen(second_path) + 1);
    append_text(after_path(note_in(record)), second_path);
    end_record(watched, record, false);
}

void log_undescribed(struct watched *watched, const struct file_place *place) {
    struct record head = {.kind = EVENT_FILE_UNDESCRIBED, .offset = watched->call.number};
    place ? log_note(watched, head, place, "") : log_plain(watched, head);
}

static void log_new_entry(struct watched *watched, const struct file_place *place) {
    mode_t mode = place->status.st_mode;
    uint8_t kind = S_ISREG(mode)   ? EVENT_FILE_CREATE
                   : S_ISDIR(mode) ? EVENT_FOLDER_CREATE
                   : S_ISLNK(mode) ? EVENT_FILE_SYMLINK
                                   : EVENT_NODE_CREATE;
    char target[MAX_PATH] = "";
    if (!mode ||
        (S_ISLNK(mode) && !read_path(watched, target, argument(&watched->call, ROLE_TARGET))))
        return log_undescribed(watched, place);
    log_note(watched, (struct record){.kind = kind, .offset = mode}, place, target);
}

static void log_bind(struct watched *watched) {
    const struct call *call = &watched->call;
    struct {
        struct sockaddr_un address;
        char terminator;
    } given = {0};
    struct local_path local;
    struct file_place place;
    size_t size = least((uint32_t)argument(call, ROLE_ADDRESS_SIZE), sizeof given.address);
    if (!read_caller(watched, &given, argument(call, ROLE_ADDRESS), size) ||
        given.address.sun_family != AF_UNIX || !*given.address.sun_path)
        return;
    localise(watched, AT_FDCWD, given.address.sun_path, &local);
    find(&local, false, &place) ? log_new_entry(watched, &place) : log_undescribed(watched, NULL);
}

/* For a link or a rename. `from` has been looked up since, as `to` is here. */
static void log_new_name(struct watched *watched, struct file_place *from) {
    const struct call *call = &watched->call;
    uint64_t flags = argument(call, ROLE_FLAGS);
    struct local_path local;
    struct file_place to;
    if (!read_local(watched, true, &local) || !find(&local, false, &to) || !to.status.st_mode)
        return log_undescribed(watched, NULL);
    uint8_t kind = effect_of(call) == EFFECT_LINK ? EVENT_FILE_LINK
                   : flags & RENAME_EXCHANGE      ? EVENT_FILE_EXCHANGE
                                                  : EVENT_FILE_RENAME;
    /* Renaming a file to another of its own names does nothing. */
    if (kind != EVENT_FILE_LINK && is_same(identity_in(&from->status), identity_in(&to.status)))
        return;
    if (kind == EVENT_FILE_LINK && to.status.st_nlink == 1)
        *from->path = 0;
    from->status = to.status;
    log_note(watched, (struct record){.kind = kind}, from, to.path);
    if (flags & RENAME_WHITEOUT)
        log_undescribed(watched, from);
}

/* Also for the other calls that change a file which they name by a path, and for attributes. */
void log_name_change(struct watched *watched) {
    const struct call *call = &watched->call;
    struct file_place place;
    if (effect_of(call) == EFFECT_BIND)
        return log_bind(watched);
    if (!find_first(watched, &place))
        return log_undescribed(watched, NULL);
    struct record head = {.kind = EVENT_FILE_ATTRIBUTE, .offset = place.status.st_mode};
    switch (effect_of(call)) {
    case EFFECT_MKDIR:
    case EFFECT_MKNOD:
    case EFFECT_SYMLINK:
        return log_new_entry(watched, &place);
    case EFFECT_LINK:
    case EFFECT_RENAME:
        return log_new_name(watched, &place);
    case EFFECT_UNLINK:
    case EFFECT_RMDIR:
        place.status = watched->before;
        head = (struct record){.kind = EVENT_FILE_REMOVE};
        break;
    case EFFECT_TRUNCATE:
        head = (struct record){.kind = EVENT_FILE_RESIZE, .offset = argument(call, ROLE_SIZE)};
        break;
    default:
        if (!S_ISREG(place.status.st_mode) && !S_ISDIR(place.status.st_mode))
            return;
        if (effect_of(call) == EFFECT_CHOWN)
            head.offset = (uint64_t)place.status.st_uid << 32 | place.status.st_gid;
        else if (effect_of(call) == EFFECT_UTIME)
            head.offset = place.status.st_mtim.tv_sec * 1000000000UL + place.status.st_mtim.tv_nsec;
    }
    log_note(watched, head, &place, "");
}
