/* The calls that write to a descriptor, sync it, or change what its number means. */
#include "preload.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <unistd.h>

#define WRITE(descriptor, bytes, offset, synchronous, call)                                        \
    struct pending_write pending;                                                                  \
    int error = begin_write(&pending, descriptor, bytes, synchronous);                             \
    return error ? fail_with(error) : end_write(&pending, descriptor, offset, call)

static size_t total_length(const struct iovec *parts, int count) {
    size_t total = 0;
    for (int i = 0; parts && count <= IOV_MAX && i < count; i++)
        if (__builtin_add_overflow(total, parts[i].iov_len, &total))
            return UNKNOWN_LENGTH;
    return total;
}

EXPORT ssize_t write(int file, const void *data, size_t bytes) {
    WRITE(file, bytes, -1, false, NEXT(write)(file, data, bytes));
}

EXPORT ssize_t pwrite(int file, const void *data, size_t bytes, off_t offset) {
    WRITE(file, bytes, offset, false, NEXT(pwrite)(file, data, bytes, offset));
}
ALIAS(pwrite64, pwrite);

EXPORT ssize_t writev(int file, const struct iovec *parts, int count) {
    WRITE(file, total_length(parts, count), -1, false, NEXT(writev)(file, parts, count));
}

EXPORT ssize_t pwritev(int file, const struct iovec *parts, int count, off_t offset) {
    WRITE(file, total_length(parts, count), offset, false,
          NEXT(pwritev)(file, parts, count, offset));
}
ALIAS(pwritev64, pwritev);

EXPORT ssize_t pwritev2(int file, const struct iovec *parts, int count, off_t offset, int flags) {
    WRITE(file, total_length(parts, count), offset, flags & (RWF_SYNC | RWF_DSYNC),
          NEXT(pwritev2)(file, parts, count, offset, flags));
}
ALIAS(pwritev64v2, pwritev2);

/* These three may wait for their source, and must not hold room in the window meanwhile. */
EXPORT ssize_t sendfile(int file, int source, off_t *offset, size_t bytes) {
    WRITE(file, UNKNOWN_LENGTH, -1, false, NEXT(sendfile)(file, source, offset, bytes));
}
ALIAS(sendfile64, sendfile);

EXPORT ssize_t splice(int source, off64_t *from, int file, off64_t *to, size_t bytes,
                      unsigned flags) {
    WRITE(file, UNKNOWN_LENGTH, -1, false, NEXT(splice)(source, from, file, to, bytes, flags));
}

EXPORT ssize_t copy_file_range(int source, off64_t *from, int file, off64_t *to, size_t bytes,
                               unsigned flags) {
    WRITE(file, UNKNOWN_LENGTH, -1, false,
          NEXT(copy_file_range)(source, from, file, to, bytes, flags));
}

EXPORT int fsync(int file) { return sync_descriptor(file, NEXT(fsync)); }
EXPORT int fdatasync(int file) { return sync_descriptor(file, NEXT(fdatasync)); }

/* Another thread may get the number, and write to it, before the call has returned. */
#define REPLACE(first, last, call)                                                                 \
    unsigned from = first, to = last;                                                              \
    forget_descriptors(from, to);                                                                  \
    int result = call;                                                                             \
    forget_descriptors(from, to);                                                                  \
    return result

EXPORT int close(int file) { REPLACE(file, file, NEXT(close)(file)); }
EXPORT int dup2(int old, int file) { REPLACE(file, file, NEXT(dup2)(old, file)); }
EXPORT int dup3(int old, int file, int flags) { REPLACE(file, file, NEXT(dup3)(old, file, flags)); }

EXPORT int fclose(FILE *stream) {
    int error = errno, file = fileno(stream);
    errno = error;
    REPLACE(file, file, NEXT(fclose)(stream));
}

EXPORT int close_range(unsigned first, unsigned last, int flags) {
    REPLACE(first, last, NEXT(close_range)(first, last, flags));
}

EXPORT void closefrom(int first) {
    NEXT(closefrom)(first);
    forget_descriptors(first, -1);
}
