/* Unix sockets, whose names are files. The supervisor makes each one, and holds it until it is
 * bound or connected: taking it from the caller then would need CAP_SYS_PTRACE in a container. */
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "view.h"

static struct held {
    int file;
    pid_t pid;
    ino_t inode;
} held[256];

long handle_socket(void) {
    static size_t next;
    int type = caller.arguments[1];
    struct stat status;
    act_as_caller(true);
    int file = socket(AF_UNIX, type, caller.arguments[2]);
    act_as_caller(false);
    if (file < 0 || fstat(file, &status))
        return -errno;
    struct held *slot = &held[next++ % COUNT(held)];
    if (slot->inode)
        close(slot->file);
    *slot = (struct held){.file = dup(file), .pid = caller.pid, .inode = status.st_ino};
    return give_descriptor(caller.id, file, type & SOCK_CLOEXEC);
}

/* The caller's socket, or else, if that cannot be seen, the last one that it made. */
static struct held *find_socket(void) {
    struct stat status;
    struct held *last = NULL;
    bool is_seen = !stat(descriptor_link(caller.arguments[0]), &status);
    for (struct held *slot = held; slot < held + COUNT(held); slot++)
        if (is_seen
                ? slot->inode == status.st_ino
                : slot->inode && slot->pid == caller.pid && (!last || slot->inode > last->inode))
            last = slot;
    return last;
}

static void release(struct held *socket) {
    if (socket) {
        close(socket->file);
        socket->inode = 0;
    }
}

/* Returns 0 for a name in the view, and the call's answer otherwise. */
static long find_name(int flags, struct place *place) {
    char bytes[sizeof(struct sockaddr_un) + 1] = {0};
    const char *name = bytes + offsetof(struct sockaddr_un, sun_path);
    socklen_t size = caller.arguments[2];
    sa_family_t family;
    if (size >= sizeof bytes || read_memory(caller.arguments[1], bytes, size))
        return RUN_IN_KERNEL;
    memcpy(&family, bytes, sizeof family);
    if (family != AF_UNIX)
        return RUN_IN_KERNEL;
    int error = *name ? resolve_name(AT_FDCWD, name, flags, place) : 0;
    if (!error && (!*name || (place->owner == SYSTEM && place->kernel_agrees))) {
        release(find_socket());
        return RUN_IN_KERNEL;
    }
    return error;
}

/* From within its folder, since the private path is too long for an address. */
static long use_name(const struct place *place, bool binds) {
    struct held *socket = find_socket();
    if (!socket)
        refuse("cannot use the socket %s in the private view: the command did not make it itself",
               place->path);
    struct place parent;
    parent_place(place, &parent);
    if (folder_of(place) == view.files)
        parent.owner = PRIVATE;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *name = strrchr(place->path, '/') + 1;
    memcpy(address.sun_path, name, strnlen(name, sizeof address.sun_path));
    int folder = openat(AT(&parent), O_PATH);
    long result = or_error(fchdir(folder));
    close(folder);
    if (result)
        return result;
    umask(caller.umask);
    act_as_caller(true);
    result = or_error(binds ? bind(socket->file, (struct sockaddr *)&address, sizeof address)
                            : connect(socket->file, (struct sockaddr *)&address, sizeof address));
    act_as_caller(false);
    umask(0);
    if (!result)
        release(socket);
    return result;
}

long handle_bind(void) {
    struct place place;
    long answer = find_name(AT_SYMLINK_NOFOLLOW, &place);
    if (answer || (answer = place.status.st_mode ? -EADDRINUSE : prepare_entry(&place)))
        return answer;
    return use_name(&place, true);
}

long handle_connect(void) {
    struct place place;
    long answer = find_name(0, &place);
    if (answer || place.owner == ABSENT)
        return answer ? answer : -ENOENT;
    if (!place.kernel_agrees)
        return *place.path ? use_name(&place, false) : -ECONNREFUSED;
    release(find_socket());
    return RUN_IN_KERNEL;
}
