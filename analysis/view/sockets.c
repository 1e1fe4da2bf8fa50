/* Unix sockets, whose names are files. The supervisor makes each one, and holds it until it is
 * bound or connected: taking it from the caller then would need CAP_SYS_PTRACE in a container. */
#include <stddef.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>

#include "view.h"

enum { NAME_OFFSET = offsetof(struct sockaddr_un, sun_path), LARGEST_DATAGRAM = 1 << 26 };

/* An absolute name is bound from files/, with this before it. It stands for the same name again
 * when a peer replies to it. */
#define FROM_ROOT "./"

static struct held {
    int file;
    pid_t pid;
    ino_t inode;
} held[256];

long handle_socket(void) {
    static size_t next;
    int type = caller.call.arguments[1];
    struct stat status;
    act_as_caller(true);
    int file = socket(AF_UNIX, type, caller.call.arguments[2]);
    act_as_caller(false);
    if (file < 0 || fstat(file, &status))
        return -errno;
    struct held *slot = &held[next++ % COUNT(held)];
    if (slot->inode)
        close(slot->file);
    *slot = (struct held){.file = dup(file), .pid = caller_pid(), .inode = status.st_ino};
    return give_descriptor(caller.id, file, type & SOCK_CLOEXEC);
}

/* The caller's socket, or else, if that cannot be seen, the last one that it made. */
static struct held *find_held(void) {
    struct stat status;
    struct held *last = NULL;
    bool is_seen = !stat(descriptor_link(ARGUMENT(FD)), &status);
    for (struct held *slot = held; slot < held + COUNT(held); slot++)
        if (is_seen
                ? slot->inode == status.st_ino
                : slot->inode && slot->pid == caller_pid() && (!last || slot->inode > last->inode))
            last = slot;
    return last;
}

static void release(void) {
    struct held *socket = find_held();
    if (socket) {
        close(socket->file);
        socket->inode = 0;
    }
}

static int find_socket(const struct place *place) {
    const struct held *socket = find_held();
    int file = socket ? socket->file : borrow_descriptor(ARGUMENT(FD));
    if (file < 0 && errno != EBADF)
        refuse("cannot use the socket %s in the private view: that takes CAP_SYS_PTRACE here "
               "(in Docker, --cap-add=SYS_PTRACE)",
               place->path);
    return file;
}

static const char *as_given(const char *name) {
    return strncmp(name, FROM_ROOT "/", strlen(FROM_ROOT "/")) ? name : name + strlen(FROM_ROOT);
}

/* Returns 0 for a name in the view, and the call's answer otherwise. */
static long find_name(uint64_t address, socklen_t size, int flags, struct place *place,
                      char *name) {
    struct sockaddr_un given = {0};
    if (!address || size > sizeof given || read_memory(address, &given, size) ||
        given.sun_family != AF_UNIX || !*given.sun_path)
        return RUN_IN_KERNEL;
    sprintf(name, "%.*s", (int)sizeof given.sun_path, given.sun_path);
    int error = resolve_name(AT_FDCWD, as_given(name), flags, place);
    if (error)
        return error;
    place->kernel_agrees &= as_given(name) == name;
    return place->kernel_agrees && (place->owner == SYSTEM || !flags) ? RUN_IN_KERNEL : 0;
}

/* Moves to where the returned name, as like the given one as can be, leads to the private entry. */
static const char *approach(const struct place *place, const char *given) {
    static char name[PATH_MAX + sizeof FROM_ROOT];
    int root = store_of(place->path)->files, folder = folder_beneath(root, place->path);
    const char *bare = given + (strncmp(given, "./", 2) ? 0 : 2);
    ssize_t above = strlen(place->path) - strlen(bare) - 1;
    if (*bare != '/' && above >= 0 && place->path[above] == '/' &&
        !strcmp(place->path + above + 1, bare)) {
        strcpy(name, given);
        folder = for_this_call(open_beneath(root, strndupa(place->path, above), O_PATH, 0));
    } else if (sprintf(name, FROM_ROOT "%s", place->path) <=
               (int)sizeof(struct sockaddr_un) - NAME_OFFSET) {
        folder = root;
    } else {
        strcpy(name, last_name(place->path));
    }
    return fchdir(folder) ? NULL : name;
}

long handle_bind(void) {
    struct place place;
    char given[sizeof(struct sockaddr_un)];
    long answer = find_name(ARGUMENT(ADDRESS), ARGUMENT(ADDRESS_SIZE), AS_ENTRY, &place, given);
    if (answer == RUN_IN_KERNEL)
        release();
    if (answer || (answer = place.status.st_mode ? -EADDRINUSE : check_entry(&place)))
        return answer;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int socket = find_socket(&place);
    const char *name = approach(&place, given);
    if (!name)
        return -errno;
    memcpy(address.sun_path, name, strnlen(name, sizeof address.sun_path));
    umask(caller_umask());
    act_as_caller(true);
    answer = or_error(bind(socket, (struct sockaddr *)&address, sizeof address));
    act_as_caller(false);
    umask(0);
    if (!answer)
        release();
    return answer;
}

long handle_socket_name(void) {
    struct sockaddr_un name = {0};
    socklen_t size = sizeof name, room;
    const uint64_t *arguments = caller.call.arguments;
    if (syscall(caller.call.number, borrow_descriptor(ARGUMENT(FD)), &name, &size) ||
        name.sun_family != AF_UNIX || as_given(name.sun_path) == name.sun_path ||
        read_memory(arguments[2], &room, sizeof room))
        return RUN_IN_KERNEL;
    memmove(name.sun_path, as_given(name.sun_path), sizeof name.sun_path - strlen(FROM_ROOT));
    size -= strlen(FROM_ROOT);
    int error = write_memory(arguments[1], &name, size < room ? size : room);
    return error ? error : write_memory(arguments[2], &size, sizeof size);
}

/* A connection or a datagram. Either may have to wait for a peer, whose calls need answers. */
struct delivery {
    uint64_t id, number;
    int socket, peer, flags;
    struct iovec data;
    struct msghdr message;
};

/* Calls `visit` for each descriptor that a message passes. */
static void each_passed(struct msghdr *message, int (*visit)(int)) {
    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
        char *end = (char *)message->msg_control + message->msg_controllen;
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS ||
            part->cmsg_len > (size_t)(end - (char *)part))
            continue;
        for (int *file = (int *)CMSG_DATA(part);
             (char *)(file + 1) <= (char *)part + part->cmsg_len; file++)
            *file = visit(*file);
    }
}

static int take_descriptor(int descriptor) { return dup(borrow_descriptor(descriptor)); }

static void *deliver(void *argument) {
    struct delivery *call = argument;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    sprintf(address.sun_path, "/proc/self/fd/%d", call->peer);
    call->message.msg_name = &address;
    call->message.msg_namelen = sizeof address;
    long result = call->number == SYS_connect
                      ? connect(call->socket, (struct sockaddr *)&address, sizeof address)
                      : sendmsg(call->socket, &call->message, call->flags);
    result = result >= 0 && call->number == SYS_sendmmsg ? 1 : or_error(result);
    each_passed(&call->message, close);
    close(call->socket);
    close(call->peer);
    send_answer(call->id, result);
    free(call->data.iov_base);
    free(call->message.msg_control);
    free(call);
    return NULL;
}

static long start_delivery(const struct delivery *prepared, int socket, const struct place *peer) {
    struct delivery *call = memcpy(resize(NULL, sizeof *call), prepared, sizeof *call);
    call->id = caller.id;
    call->number = caller.call.number;
    call->socket = dup(socket);
    call->peer = open(handle_of(peer), O_PATH);
    call->message.msg_iov = &call->data;
    call->message.msg_iovlen = 1;
    each_passed(&call->message, take_descriptor);
    act_as_caller(true); /* which the thread inherits */
    start_thread(deliver, call);
    act_as_caller(false);
    return ANSWERED;
}

long handle_connect(void) {
    struct place peer;
    char name[sizeof(struct sockaddr_un)];
    long answer = find_name(ARGUMENT(ADDRESS), ARGUMENT(ADDRESS_SIZE), 0, &peer, name);
    if (!answer)
        answer = peer.status.st_mode
                     ? start_delivery(&(struct delivery){0}, find_socket(&peer), &peer)
                     : -ENOENT;
    /* One that is refused may be tried again, and is then taken from the caller if that can be. */
    if (answer == RUN_IN_KERNEL || (answer == ANSWERED && S_ISSOCK(peer.status.st_mode)))
        release();
    return answer;
}

static int append(struct iovec *buffer, const void *address, size_t size) {
    if (size > LARGEST_DATAGRAM - buffer->iov_len)
        return -EMSGSIZE;
    buffer->iov_base = resize(buffer->iov_base, buffer->iov_len + size + 1);
    buffer->iov_len += size;
    return read_memory((uint64_t)address, (char *)buffer->iov_base + buffer->iov_len - size, size);
}

static int read_message(const struct msghdr *given, struct delivery *call) {
    struct iovec part, control = {0};
    int error = given->msg_iovlen > UIO_MAXIOV ? -EMSGSIZE
                                               : append(&call->data, (void *)ARGUMENT(DATA),
                                                        HAS_ARGUMENT(DATA) ? ARGUMENT(SIZE) : 0);
    for (size_t i = 0; !error && i < given->msg_iovlen; i++)
        if (!(error = read_memory((uint64_t)(given->msg_iov + i), &part, sizeof part)))
            error = append(&call->data, part.iov_base, part.iov_len);
    if (!error)
        error = append(&control, given->msg_control, given->msg_controllen);
    call->message =
        (struct msghdr){.msg_control = control.iov_base, .msg_controllen = control.iov_len};
    /* Of several messages, only the first is sent, as the call's result says. */
    if (!error && HAS_ARGUMENT(MESSAGES))
        error = write_memory(ARGUMENT(MESSAGES) + offsetof(struct mmsghdr, msg_len),
                             &(unsigned){call->data.iov_len}, sizeof(unsigned));
    if (error) {
        free(call->data.iov_base);
        free(control.iov_base);
    }
    return error;
}

long handle_send(void) {
    struct msghdr given = {.msg_name = (void *)ARGUMENT(ADDRESS),
                           .msg_namelen = ARGUMENT(ADDRESS_SIZE)};
    struct place peer;
    char name[sizeof(struct sockaddr_un)];
    if (!HAS_ARGUMENT(ADDRESS) &&
        ((HAS_ARGUMENT(MESSAGES) && !ARGUMENT(SIZE)) ||
         read_memory(ARGUMENT(MESSAGE) | ARGUMENT(MESSAGES), &given, sizeof given)))
        return RUN_IN_KERNEL;
    struct delivery call = {.flags = ARGUMENT(FLAGS) | MSG_NOSIGNAL};
    long answer = find_name((uint64_t)given.msg_name, given.msg_namelen, 0, &peer, name);
    if (answer || (answer = peer.status.st_mode ? read_message(&given, &call) : -ENOENT))
        return answer;
    return start_delivery(&call, find_socket(&peer), &peer);
}
