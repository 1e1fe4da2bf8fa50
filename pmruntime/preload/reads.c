/* Reading into a pool. The kernel would answer a read-only page with EFAULT, so the data goes to a
 * buffer first, and from there into the pool by ordinary stores, which wait for the window. */
#include "preload.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

_Noreturn void __chk_fail(void);

/* Aligned to a page, as O_DIRECT needs. Only the pages that are filled cost memory. */
static char *new_buffer(size_t bytes) {
    return NEXT(mmap)(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void deliver(char *buffer, size_t bytes, ssize_t got, const struct iovec *parts, int count) {
    int error = errno;
    size_t filled = got > 0 ? smaller(got, bytes) : 0;
    for (size_t done = 0; done < filled && count-- > 0; parts++) {
        size_t length = smaller(parts->iov_len, filled - done);
        memcpy(parts->iov_base, buffer + done, length);
        done += length;
    }
    NEXT(munmap)(buffer, bytes);
    errno = error;
}

/* Returns the parts' total length if any of them lies in a pool, and otherwise 0. */
static size_t bytes_to_buffer(const struct iovec *parts, size_t count) {
    size_t total = 0;
    bool needed = false;
    for (size_t i = 0; parts && count <= IOV_MAX && i < count; i++) {
        needed |= overlaps_pool(parts[i].iov_base, parts[i].iov_len);
        total += parts[i].iov_len;
    }
    return needed ? total : 0;
}

/* `call` reads into `into`, an array of `into_count` parts. */
#define READ_PARTS(parts, count, call)                                                             \
    const struct iovec *into = parts;                                                              \
    size_t into_count = count, total = bytes_to_buffer(into, into_count);                          \
    if (!total)                                                                                    \
        return call;                                                                               \
    const struct iovec *wanted = into, whole = {new_buffer(total), total};                         \
    if (whole.iov_base == MAP_FAILED)                                                              \
        return fail_with(ENOMEM);                                                                  \
    into = &whole, into_count = 1;                                                                 \
    ssize_t got = call;                                                                            \
    deliver(whole.iov_base, total, got, wanted, count);                                            \
    return got

#define READ(data, bytes, call)                                                                    \
    const struct iovec part = {data, bytes};                                                       \
    READ_PARTS(&part, 1, call)

EXPORT ssize_t read(int file, void *data, size_t bytes) {
    READ(data, bytes, NEXT(read)(file, into->iov_base, bytes));
}

EXPORT ssize_t pread(int file, void *data, size_t bytes, off_t offset) {
    READ(data, bytes, NEXT(pread)(file, into->iov_base, bytes, offset));
}
ALIAS(pread64, pread);

EXPORT ssize_t readv(int file, const struct iovec *parts, int count) {
    READ_PARTS(parts, count, NEXT(readv)(file, into, into_count));
}

EXPORT ssize_t preadv(int file, const struct iovec *parts, int count, off_t offset) {
    READ_PARTS(parts, count, NEXT(preadv)(file, into, into_count, offset));
}
ALIAS(preadv64, preadv);

EXPORT ssize_t preadv2(int file, const struct iovec *parts, int count, off_t offset, int flags) {
    READ_PARTS(parts, count, NEXT(preadv2)(file, into, into_count, offset, flags));
}
ALIAS(preadv64v2, preadv2);

EXPORT ssize_t recv(int socket, void *data, size_t bytes, int flags) {
    READ(data, bytes, NEXT(recv)(socket, into->iov_base, bytes, flags));
}

EXPORT ssize_t recvfrom(int socket, void *data, size_t bytes, int flags, __SOCKADDR_ARG sender,
                        socklen_t *length) {
    READ(data, bytes, NEXT(recvfrom)(socket, into->iov_base, bytes, flags, sender, length));
}

static ssize_t receive_into(int socket, struct msghdr *message, const struct iovec *parts,
                            size_t count, int flags) {
    if (parts == message->msg_iov)
        return NEXT(recvmsg)(socket, message, flags);
    struct msghdr copy = *message;
    copy.msg_iov = (struct iovec *)parts;
    copy.msg_iovlen = count;
    ssize_t got = NEXT(recvmsg)(socket, &copy, flags);
    message->msg_namelen = copy.msg_namelen;
    message->msg_controllen = copy.msg_controllen;
    message->msg_flags = copy.msg_flags;
    return got;
}

EXPORT ssize_t recvmsg(int socket, struct msghdr *message, int flags) {
    if (!message)
        return NEXT(recvmsg)(socket, message, flags);
    READ_PARTS(message->msg_iov, message->msg_iovlen,
               receive_into(socket, message, into, into_count, flags));
}

EXPORT ssize_t getrandom(void *data, size_t bytes, unsigned flags) {
    READ(data, bytes, NEXT(getrandom)(into->iov_base, bytes, flags));
}

/* stdio hands a long read straight to the kernel. */
static ssize_t read_stream(void *data, size_t bytes, FILE *stream, __typeof__(fread) *real) {
    READ(data, bytes, (ssize_t)real(into->iov_base, 1, bytes, stream));
}

static size_t read_items(void *data, size_t size, size_t count, FILE *stream,
                         __typeof__(fread) *real) {
    if (!overlaps_pool(data, size * count))
        return real(data, size, count, stream);
    ssize_t got = read_stream(data, size * count, stream, real);
    return got < 0 ? 0 : got / size;
}

EXPORT size_t fread(void *data, size_t size, size_t count, FILE *stream) {
    return read_items(data, size, count, stream, NEXT(fread));
}

#undef fread_unlocked
EXPORT size_t fread_unlocked(void *data, size_t size, size_t count, FILE *stream) {
    return read_items(data, size, count, stream, NEXT(fread_unlocked));
}

/* _FORTIFY_SOURCE calls the rest. */
static size_t checked(size_t size, size_t count, size_t room) {
    size_t bytes;
    if (__builtin_mul_overflow(size, count, &bytes) || bytes > room)
        __chk_fail();
    return count;
}

EXPORT ssize_t __read_chk(int file, void *data, size_t bytes, size_t room) {
    return read(file, data, checked(1, bytes, room));
}

EXPORT ssize_t __pread_chk(int file, void *data, size_t bytes, off_t offset, size_t room) {
    return pread(file, data, checked(1, bytes, room), offset);
}

EXPORT ssize_t __pread64_chk(int file, void *data, size_t bytes, off_t offset, size_t room) {
    return __pread_chk(file, data, bytes, offset, room);
}

EXPORT ssize_t __recv_chk(int socket, void *data, size_t bytes, size_t room, int flags) {
    return recv(socket, data, checked(1, bytes, room), flags);
}

EXPORT ssize_t __recvfrom_chk(int socket, void *data, size_t bytes, size_t room, int flags,
                              __SOCKADDR_ARG sender, socklen_t *length) {
    return recvfrom(socket, data, checked(1, bytes, room), flags, sender, length);
}

EXPORT size_t __fread_chk(void *data, size_t room, size_t size, size_t count, FILE *stream) {
    return fread(data, size, checked(size, count, room), stream);
}

EXPORT size_t __fread_unlocked_chk(void *data, size_t room, size_t size, size_t count,
                                   FILE *stream) {
    return fread_unlocked(data, size, checked(size, count, room), stream);
}
