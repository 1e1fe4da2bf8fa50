/* A pool's file: its header, its creation and its lock. */
#include "pool.h"
#include "words.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define POOL_MAGIC "PMRPOOL"
enum { POOL_VERSION = 1 };

/* Later versions keep the magic, the version and the checksum where they are. */
struct pool_header {
    char magic[8];
    uint32_t version;
    uint32_t data_offset;
    uint64_t size;
    char layout[32];
    uint64_t checksum;
};
_Static_assert(sizeof(struct pool_header) == PMR_LINE, "the header is one line");

static uint64_t header_checksum(const struct pool_header *header) {
    return checksum(header, offsetof(struct pool_header, checksum));
}

static pmr_status checked(int result) {
    return result < 0 ? pmri_status_from_errno(errno) : PMR_OK;
}

static pmr_status fill(int fd, const struct pool_header *header) {
    /* With its blocks reserved, a full disk cannot turn a later store into SIGBUS. */
    int error;
    while ((error = posix_fallocate(fd, 0, POOL_HEADER_SIZE + header->size)) == EINTR)
        continue;
    if (error)
        return pmri_status_from_errno(error);
    if (pwrite(fd, header, sizeof *header, 0) != sizeof *header)
        return PMR_ERR_IO;
    return checked(fsync(fd));
}

/* A file with no name vanishes in a crash. PMR_ERR_UNSUPPORTED if there are none here. */
static pmr_status create_unnamed(int folder, const char *path, const struct pool_header *header) {
    if (access("/proc/self/fd", X_OK) != 0)
        return PMR_ERR_UNSUPPORTED;
    int fd = openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    if (fd < 0)
        return errno == EOPNOTSUPP || errno == EISDIR ? PMR_ERR_UNSUPPORTED : checked(fd);
    char self[32];
    snprintf(self, sizeof self, "/proc/self/fd/%d", fd);
    pmr_status status = fill(fd, header);
    if (status == PMR_OK)
        status = checked(linkat(AT_FDCWD, self, AT_FDCWD, path, AT_SYMLINK_FOLLOW));
    if (status == PMR_OK)
        status = checked(fsync(fd));
    close(fd);
    return status;
}

static pmr_status create_named(int folder, const char *path, const struct pool_header *header) {
    char name[48];
    int fd;
    unsigned attempt = 0;
    do {
        snprintf(name, sizeof name, ".pmruntime-%d-%u", (int)getpid(), attempt++);
        fd = openat(folder, name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    } while (fd < 0 && errno == EEXIST);
    TRY(checked(fd));
    pmr_status status = fill(fd, header);
    if (status == PMR_OK)
        status = checked(linkat(folder, name, AT_FDCWD, path, 0));
    unlinkat(folder, name, 0);
    close(fd);
    return status;
}

pmr_status pmri_pool_file_create(const char *path, const char *layout, size_t size) {
    struct pool_header header = {POOL_MAGIC, POOL_VERSION, POOL_HEADER_SIZE, size, "", 0};
    char path_copy[PATH_MAX];
    if (strlen(path) >= sizeof path_copy || (layout && strlen(layout) >= sizeof header.layout))
        return PMR_ERR_ARGUMENT;
    if (size == 0 || size > SIZE_LIMIT)
        return PMR_ERR_SIZE;
    /* Linking is what refuses to replace a file; this only saves allocating one first. */
    if (access(path, F_OK) == 0)
        return PMR_ERR_EXISTS;
    strcpy(header.layout, layout ? layout : "");
    header.checksum = header_checksum(&header);

    int folder = open(dirname(strcpy(path_copy, path)), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    TRY(checked(folder));
    pmr_status status = create_unnamed(folder, path, &header);
    if (status == PMR_ERR_UNSUPPORTED)
        status = create_named(folder, path, &header);
    if (status == PMR_OK)
        status = checked(fsync(folder));
    close(folder);
    return status;
}

static pmr_status lock_and_check(pmr_pool *pool, const char *layout) {
    struct stat file;
    TRY(checked(fstat(pool->fd, &file)));
    if (!S_ISREG(file.st_mode))
        return PMR_ERR_FOREIGN;
    TRY(checked(flock(pool->fd, LOCK_NB | (pool->flags & PMR_POOL_READ_ONLY ? LOCK_SH : LOCK_EX))));

    struct pool_header header = {0};
    TRY(checked((int)pread(pool->fd, &header, sizeof header, 0)));
    if (memcmp(header.magic, POOL_MAGIC, sizeof header.magic) != 0) {
        memcpy(header.magic, POOL_MAGIC, sizeof header.magic);
        return header.checksum == header_checksum(&header) ? PMR_ERR_DAMAGED : PMR_ERR_FOREIGN;
    }
    if (header.checksum != header_checksum(&header))
        return PMR_ERR_DAMAGED;
    if (header.version > POOL_VERSION)
        return PMR_ERR_VERSION;
    if (header.data_offset != POOL_HEADER_SIZE || header.size == 0 || header.size > SIZE_LIMIT)
        return PMR_ERR_DAMAGED;
    if (layout && strncmp(layout, header.layout, sizeof header.layout) != 0)
        return PMR_ERR_FOREIGN;
    if ((uint64_t)file.st_size != POOL_HEADER_SIZE + header.size)
        return PMR_ERR_SIZE;
    pool->size = header.size;
    return PMR_OK;
}

pmr_status pmri_pool_file_open(pmr_pool *pool, const char *path, const char *layout) {
    /* O_NONBLOCK keeps a named pipe from hanging the call. */
    int mode = pool->flags & PMR_POOL_READ_ONLY ? O_RDONLY : O_RDWR;
    TRY(checked(pool->fd = open(path, mode | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)));
    pmr_status status = lock_and_check(pool, layout);
    if (status != PMR_OK)
        close(pool->fd);
    return status;
}

pmr_status pmri_pool_file_check_mark(const pmr_pool *pool) {
    uint64_t mark = 0;
    TRY(checked((int)pread(pool->fd, &mark, sizeof mark, POOL_MARK_OFFSET)));
    return mark == POOL_MIXED_MARK ? PMR_ERR_UNSAVED : PMR_OK;
}
