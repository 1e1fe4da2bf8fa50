#define _GNU_SOURCE
#include "pool.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *map_file(int file, size_t bytes, struct pool *pool) {
    struct stat status;
    /* The mapping keeps the lock after the descriptor is closed. */
    if (flock(file, LOCK_EX | LOCK_NB) != 0)
        return errno == EWOULDBLOCK ? "another process has the pool open" : strerror(errno);
    if (fstat(file, &status) != 0)
        return strerror(errno);
    if (!S_ISREG(status.st_mode))
        return "not a regular file";
    if (status.st_size != 0) {
        bytes = status.st_size;
    } else if (bytes == 0) {
        return "the file is empty";
    } else {
        /* Reserving the blocks turns a full disk into an error here, not a SIGBUS later. */
        int failure = posix_fallocate(file, 0, bytes);
        if (failure != 0)
            return strerror(ftruncate(file, 0) == 0 ? failure : errno);
    }
    int access = PROT_READ | PROT_WRITE;
    void *base = mmap(NULL, bytes, access, MAP_SHARED_VALIDATE | MAP_SYNC, file, 0);
    if (base == MAP_FAILED) /* not a DAX mount */
        base = mmap(NULL, bytes, access, MAP_SHARED, file, 0);
    if (base == MAP_FAILED)
        return strerror(errno);
    *pool = (struct pool){base, bytes};
    return NULL;
}

const char *pool_open(const char *path, size_t bytes, struct pool *pool) {
    int file = open(path, O_RDWR | O_CLOEXEC | (bytes ? O_CREAT : 0), 0666);
    if (file < 0)
        return strerror(errno);
    const char *error = map_file(file, bytes, pool);
    close(file);
    return error;
}

void pool_prefault(struct pool pool) { madvise(pool.base, pool.bytes, MADV_POPULATE_WRITE); }

void pool_close(struct pool pool) { munmap(pool.base, pool.bytes); }
