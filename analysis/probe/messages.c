/* What one process learns of another through a pipe, a socket or wait.
 *
 * A channel has the same number where it is written and where it is read: a pipe's inode, or a hash
 * of ports or of an address. A connected Unix socket has only its own inode, so CONNECT and ACCEPT
 * say which two belong together. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "probe.h"

static const uint64_t IS_HASH = 1ull << 62;

/* Zero for no name. A host has many addresses, so of an Internet one only the port counts. */
static uint32_t hash_address(const struct sockaddr_un *address, size_t size) {
    if (size <= sizeof address->sun_family)
        return 0;
    if (address->sun_family != AF_UNIX)
        return ((const struct sockaddr_in *)address)->sin_port;
    const char *path = address->sun_path;
    size_t length = least(size, sizeof *address) - sizeof address->sun_family;
    uint64_t hash = 0;
    /* The private view may reach a socket by another folder. */
    for (size_t i = 0; i < length && (path[i] || !*path); i++)
        hash = path[i] == '/' ? 0 : fold(hash + (uint8_t)path[i] + 1, GOLDEN_RATIO);
    return hash | 1u << 31;
}

static uint32_t name_of(int descriptor, long getter) {
    struct sockaddr_un address;
    socklen_t size = sizeof address;
    return KERNEL(getter, descriptor, &address, &size) ? 0 : hash_address(&address, size);
}

static uint32_t destination_of(const struct call *call) {
    uint64_t name = call->number == SYS_sendto ? call->arguments[4] : 0, size = call->arguments[5];
    struct msghdr message;
    struct sockaddr_un address;
    if (call->number == SYS_sendmsg && copy_in(&message, call->arguments[1], sizeof message))
        name = (uint64_t)message.msg_name, size = message.msg_namelen;
    size = least((socklen_t)size, sizeof address);
    return name && copy_in(&address, name, size) ? hash_address(&address, size) : 0;
}

static int option_of(int descriptor, int option) {
    int value = 0;
    KERNEL(SYS_getsockopt, descriptor, SOL_SOCKET, option, &value, &(socklen_t){sizeof value});
    return value;
}

/* Zero if the descriptor is no pipe or socket. */
static uint64_t channel_of(const struct call *call, int descriptor, bool is_sending) {
    struct stat status;
    if (KERNEL(SYS_fstat, descriptor, &status))
        return 0;
    if (!S_ISSOCK(status.st_mode))
        return S_ISFIFO(status.st_mode) ? status.st_ino : 0;
    uint64_t own = name_of(descriptor, SYS_getsockname),
             peer = name_of(descriptor, SYS_getpeername);
    if (option_of(descriptor, SO_TYPE) == SOCK_DGRAM) {
        uint64_t receiver = !is_sending ? own : destination_of(call) ? destination_of(call) : peer;
        return receiver ? IS_HASH | receiver : status.st_ino;
    }
    if (option_of(descriptor, SO_DOMAIN) == AF_UNIX)
        return status.st_ino;
    return IS_HASH | (is_sending ? own << 32 | peer : peer << 32 | own);
}

static void log_transfer(struct watched *watched, uint8_t kind, int descriptor, uint32_t size) {
    uint64_t channel = channel_of(&watched->call, descriptor, kind == EVENT_TRANSMIT);
    if (channel)
        log_plain(watched, (struct record){.kind = kind, .offset = channel, .size = size});
}

static void log_end(struct watched *watched, uint8_t kind, int descriptor, uint32_t name) {
    struct stat status;
    if (option_of(descriptor, SO_DOMAIN) == AF_UNIX && !KERNEL(SYS_fstat, descriptor, &status))
        log_plain(watched, (struct record){.kind = kind, .offset = status.st_ino, .size = name});
}

void before_message_call(struct watched *watched) {
    const struct call *call = &watched->call;
    int descriptor = call->arguments[0];
    if ((call->number == SYS_close || (call->number == SYS_shutdown && call->arguments[1])) &&
        (descriptor_flags(watched, descriptor) & O_ACCMODE) != O_RDONLY)
        log_transfer(watched, EVENT_TRANSMIT, descriptor, 0);
}

static void log_waited(struct watched *watched, long pid) {
    if (pid > 0)
        log_plain(watched, (struct record){.kind = EVENT_WAITED, .offset = pid});
}

/* sendmmsg and recvmmsg count messages. */
static uint32_t bytes_moved(const struct call *call, long result) {
    const struct mmsghdr *messages = (const void *)argument(call, ROLE_MESSAGES);
    uint32_t bytes = messages ? 0 : result;
    for (long i = 0; messages && i < result; i++)
        bytes += messages[i].msg_len;
    return bytes;
}

void after_message_call(struct watched *watched, long result) {
    const struct call *call = &watched->call;
    const uint64_t *arguments = call->arguments;
    int descriptor = arguments[0];
    switch (call->number) {
    case SYS_wait4:
        return log_waited(watched, result);
    case SYS_waitid:
        return log_waited(watched, arguments[2] ? ((const siginfo_t *)arguments[2])->si_pid : 0);
    case SYS_socketpair: {
        const int *ends = (const void *)arguments[3];
        uint32_t name = KERNEL(SYS_gettid);
        log_end(watched, EVENT_CONNECT, ends[0], name);
        return log_end(watched, EVENT_ACCEPT, ends[1], name);
    }
    case SYS_connect:
        return log_end(watched, EVENT_CONNECT, descriptor, name_of(descriptor, SYS_getpeername));
    case SYS_accept:
    case SYS_accept4:
        return log_end(watched, EVENT_ACCEPT, result, name_of(result, SYS_getsockname));
    }
    bool peeks = !has_argument(call, ROLE_OFFSET) && argument(call, ROLE_FLAGS) & MSG_PEEK;
    if (effect_of(call) == EFFECT_WRITE && result)
        log_transfer(watched, EVENT_TRANSMIT, descriptor, bytes_moved(call, result));
    else if (effect_of(call) == EFFECT_READ && !peeks)
        log_transfer(watched, EVENT_RECEIVE, descriptor, bytes_moved(call, result));
}
