#include "status.h"

#include <errno.h>
#include <stddef.h>

#define DESCRIBE(status, message) [status] = {#status, message}

static const struct {
    const char *name, *message;
} descriptions[] = {
    DESCRIBE(PMR_OK, "success"),
    DESCRIBE(PMR_END, "there are no more entries"),
    DESCRIBE(PMR_ERR_ARGUMENT, "an argument is null, misaligned or out of range"),
    DESCRIBE(PMR_ERR_SIZE, "the size is wrong"),
    DESCRIBE(PMR_ERR_FULL, "the log is full"),
    DESCRIBE(PMR_ERR_NOT_FOUND, "there is no such file or folder"),
    DESCRIBE(PMR_ERR_EXISTS, "something is already stored there"),
    DESCRIBE(PMR_ERR_LOCKED, "the pool or region is in use"),
    DESCRIBE(PMR_ERR_FOREIGN, "the file or region holds something else"),
    DESCRIBE(PMR_ERR_DAMAGED, "the stored data is damaged"),
    DESCRIBE(PMR_ERR_VERSION, "the format is newer than this library"),
    DESCRIBE(PMR_ERR_UNFORMATTED, "nothing has been created in the region"),
    DESCRIBE(PMR_ERR_READ_ONLY, "the pool is read-only"),
    DESCRIBE(PMR_ERR_PERMISSION, "permission is denied"),
    DESCRIBE(PMR_ERR_NO_SPACE, "the file system has no room"),
    DESCRIBE(PMR_ERR_NO_MEMORY, "there is not enough memory"),
    DESCRIBE(PMR_ERR_UNSUPPORTED, "a forced instruction is unknown or not available"),
    DESCRIBE(PMR_ERR_IO, "a system call failed"),
    DESCRIBE(PMR_ERR_UNSAVED, "the pool's last user ended without finishing a save"),
    DESCRIBE(PMR_ERR_POWER_FAILED, "a power-fail notice has stopped the pool's writers"),
};

static int is_known(pmr_status status) {
    return (size_t)status < sizeof descriptions / sizeof *descriptions;
}

const char *pmr_status_name(pmr_status status) {
    return is_known(status) ? descriptions[status].name : "PMR_UNKNOWN";
}

const char *pmr_status_message(pmr_status status) {
    return is_known(status) ? descriptions[status].message : "unknown status";
}

pmr_status pmri_status_from_errno(int error) {
    switch (error) {
    case ENOENT:
    case ENOTDIR:
        return PMR_ERR_NOT_FOUND;
    case EEXIST:
        return PMR_ERR_EXISTS;
    case EISDIR:
    case ENXIO:
        return PMR_ERR_FOREIGN;
    case EWOULDBLOCK:
        return PMR_ERR_LOCKED;
    case EACCES:
    case EPERM:
    case EROFS:
        return PMR_ERR_PERMISSION;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
        return PMR_ERR_NO_SPACE;
    case ENOMEM:
        return PMR_ERR_NO_MEMORY;
    case ENAMETOOLONG:
    case ELOOP:
        return PMR_ERR_ARGUMENT;
    default:
        return PMR_ERR_IO;
    }
}
