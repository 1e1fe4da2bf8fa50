/* What system calls do to the command's streams, its sockets and its files. */
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "probe.h"

enum { LONGEST_SYNC = 1 << 30 };

static bool is_same(const struct stat *status, struct identity identity) {
    return status->st_dev == identity.device && status->st_ino == identity.inode;
}

static bool is_positioned(uint64_t number) {
    return number == SYS_pwrite64 || number == SYS_pwritev || number == SYS_pwritev2;
}

static bool writes(uint64_t number) {
    return number == SYS_write || number == SYS_writev || number == SYS_sendto ||
           number == SYS_sendmsg || is_positioned(number);
}

uint64_t client_output_size(const struct call *call) {
    struct stat status;
    bool is_wanted = arena->has_client && writes(call->number);
    return is_wanted && !KERNEL(SYS_fstat, kept_base + KEPT_CLIENT_OUTPUT, &status) ? status.st_size
                                                                                    : 0;
}

static void log_note(struct context *context, struct record head, const struct stat *status,
                     const char *path, const void *data, size_t size) {
    size_t length = strlen(path) + 1;
    head.size = size;
    struct record *record = new_record(context, head, sizeof(struct file_note) + length + size);
    struct file_note *note = (void *)(record + 1);
    note->file = status ? (struct identity){status->st_dev, status->st_ino} : (struct identity){0};
    memcpy(note->text, path, length);
    memcpy(note->text + length, data, size);
    publish(context, record);
}

/* One record for each piece of what was written. */
static void log_written(struct context *context, struct record head, const struct call *call,
                        uint64_t size, const struct stat *status, const char *path) {
    const uint64_t *arguments = call->arguments, number = call->number;
    const struct iovec whole = {(void *)arguments[1], size}, *part = &whole;
    if (number == SYS_writev || number == SYS_pwritev || number == SYS_pwritev2)
        part = (const void *)arguments[1];
    else if (number == SYS_sendmsg)
        part = ((const struct msghdr *)arguments[1])->msg_iov;
    for (; size; part++)
        for (size_t done = 0, piece; size && done < part->iov_len; done += piece, size -= piece) {
            piece = part->iov_len - done < size ? part->iov_len - done : size;
            piece = piece < MAX_STORE ? piece : MAX_STORE;
            log_note(context, head, status, path, (const char *)part->iov_base + done, piece);
            head.offset += head.kind == EVENT_SEND ? 0 : piece;
        }
}

static void log_write(struct context *context, const struct call *call, long result,
                      struct record head, const struct stat *status) {
    int descriptor = call->arguments[0];
    char path[MAX_PATH];
    if (is_same(status, arena->output) && descriptor != STDERR_FILENO) {
        head.kind = EVENT_OUTPUT, head.size = result;
        log_event(context, head);
    } else if (S_ISSOCK(status->st_mode) && arena->has_client) {
        head.kind = EVENT_SEND;
        log_written(context, head, call, result, NULL, "");
    } else if (S_ISREG(status->st_mode) && !is_same(status, arena->errors)) {
        long flags = KERNEL(SYS_fcntl, descriptor, F_GETFL);
        bool has_position = is_positioned(call->number) && (int64_t)call->arguments[3] >= 0;
        head.kind = EVENT_FILE_WRITE;
        head.offset = !has_position ? (uint64_t)KERNEL(SYS_lseek, descriptor, 0, SEEK_CUR) - result
                      : flags & O_APPEND ? (uint64_t)status->st_size - result
                                         : call->arguments[3];
        descriptor_path(path, descriptor);
        log_written(context, head, call, result, status, status->st_nlink ? path : "");
        head.kind = EVENT_FILE_SYNC, head.mapping = result;
        if (flags & O_DSYNC)
            log_note(context, head, status, status->st_nlink ? path : "", NULL, 0);
    }
}

static void log_descriptor(struct context *context, struct record head, int descriptor,
                           uint8_t kind) {
    char path[MAX_PATH];
    struct stat status;
    if (KERNEL(SYS_fstat, descriptor, &status) ||
        !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)))
        return;
    descriptor_path(path, descriptor);
    head.kind = kind, head.offset = kind == EVENT_FILE_RESIZE ? status.st_size : 0;
    log_note(context, head, &status, status.st_nlink ? path : "", NULL, 0);
}

/* For bytes that the kernel put in a file, which never passed through the command's memory. */
static void log_read_back(struct context *context, struct record head, int folder, const char *name,
                          uint64_t start, uint64_t size) {
    char path[MAX_PATH], piece[MAX_STORE];
    struct stat status;
    long file = KERNEL(SYS_openat, folder, name, O_RDONLY | O_NONBLOCK), got;
    if (is_error(file))
        return;
    KERNEL(SYS_fstat, file, &status);
    descriptor_path(path, file);
    head.kind = EVENT_FILE_WRITE;
    for (head.offset = start; size; head.offset += got, size -= got) {
        got = KERNEL(SYS_pread64, file, piece, size < MAX_STORE ? size : MAX_STORE, head.offset);
        if (got <= 0)
            break;
        log_note(context, head, &status, status.st_nlink ? path : "", piece, got);
    }
    KERNEL(SYS_close, file);
}

/* `end` is where the copy ended, or null if that is the descriptor's position. */
static void log_copy(struct context *context, struct record head, int descriptor,
                     const uint64_t *end, uint64_t size) {
    char link[32];
    struct stat status;
    if (!size || KERNEL(SYS_fstat, descriptor, &status) || is_same(&status, arena->errors))
        return;
    descriptor_link(link, descriptor);
    if (is_same(&status, arena->output)) {
        head.kind = EVENT_OUTPUT, head.size = size;
        log_event(context, head);
    } else if (S_ISREG(status.st_mode)) {
        uint64_t position = end ? *end : (uint64_t)KERNEL(SYS_lseek, descriptor, 0, SEEK_CUR);
        log_read_back(context, head, AT_FDCWD, link, position - size, size);
    }
}

/* With the links among its folders resolved, as in the path of a descriptor. */
static void absolute_path(char to[2 * MAX_PATH], int folder, uint64_t address) {
    char path[MAX_PATH + 2] = "./", *given = path + 2, *name = given;
    copy_path_in(given, address);
    for (size_t end = strlen(given); end > 1 && given[end - 1] == '/';)
        given[--end] = 0;
    for (char *at = given; *at; at++)
        name = *at == '/' ? at + 1 : name;
    char first = *name;
    *name = 0;
    long parent = KERNEL(SYS_openat, folder, *given == '/' ? given : path, O_RDONLY | O_DIRECTORY);
    *name = first;
    size_t length = is_error(parent) ? 0 : descriptor_path(to, parent);
    append_text(append_text(to + (length > 1 ? length : 0), "/"), name);
    if (!is_error(parent))
        KERNEL(SYS_close, parent);
}

/* `is_at` says whether a folder's descriptor comes before each path. */
static void log_paths(struct context *context, struct record head, uint8_t kind,
                      const uint64_t *arguments, bool is_at) {
    char first[2 * MAX_PATH], second[2 * MAX_PATH] = "";
    absolute_path(first, is_at ? (int)arguments[0] : AT_FDCWD, arguments[is_at]);
    if (kind == EVENT_FILE_RENAME || kind == EVENT_FILE_LINK)
        absolute_path(second, is_at ? (int)arguments[2] : AT_FDCWD, arguments[1 + 2 * is_at]);
    head.kind = kind, head.offset = kind == EVENT_FILE_RESIZE ? arguments[1] : 0;
    log_note(context, head, NULL, first, second, strlen(second));
}

static void log_symlink(struct context *context, struct record head, uint64_t text, int folder,
                        uint64_t name) {
    char path[2 * MAX_PATH], target[MAX_PATH];
    absolute_path(path, folder, name);
    copy_path_in(target, text);
    head.kind = EVENT_FILE_SYMLINK;
    log_note(context, head, NULL, path, target, strlen(target));
}

/* A file from O_TMPFILE had no path while it was written. It counts as synced. */
static void log_link(struct context *context, struct record head, const uint64_t *arguments) {
    char path[2 * MAX_PATH];
    struct stat status;
    absolute_path(path, arguments[2], arguments[3]);
    if (!(arguments[4] & (AT_EMPTY_PATH | AT_SYMLINK_FOLLOW)) || KERNEL(SYS_stat, path, &status) ||
        !S_ISREG(status.st_mode) || status.st_nlink > 1)
        return log_paths(context, head, EVENT_FILE_LINK, arguments, true);
    head.kind = EVENT_FILE_CREATE;
    log_note(context, head, NULL, path, NULL, 0);
    log_read_back(context, head, AT_FDCWD, path, 0, status.st_size);
    head.kind = EVENT_FILE_SYNC;
    log_note(context, head, NULL, path, NULL, 0);
}

static void log_msync(struct context *context, struct record head, uint64_t start, uint64_t size) {
    uint64_t end = (start + size + PAGE_BYTES - 1) & -PAGE_BYTES;
    for (head.kind = EVENT_MSYNC; (start = next_pm(context, start, end)) < end;
         start += head.size) {
        const struct region *region = region_of(context, start, true);
        uint64_t left = (end < region->end ? end : region->end) - start;
        head.size = left < LONGEST_SYNC ? left : LONGEST_SYNC;
        head.mapping = region->mapping, head.offset = offset_in(region, start);
        if (region->is_shared)
            log_event(context, head);
    }
}

static void log_open(struct context *context, struct record head, int descriptor, uint64_t flags) {
    if (flags & O_CREAT)
        log_descriptor(context, head, descriptor, EVENT_FILE_CREATE);
    if (flags & O_TRUNC)
        log_descriptor(context, head, descriptor, EVENT_FILE_RESIZE);
}

void log_file_effects(struct context *context, const struct call *call, long result, uint32_t site,
                      uint64_t client_output) {
    const uint64_t *arguments = call->arguments, number = call->number;
    struct record head = {.site = site};
    struct stat status;
    if (writes(number) && result && !KERNEL(SYS_fstat, arguments[0], &status))
        return head.offset = client_output, log_write(context, call, result, head, &status);
    switch (number) {
    case SYS_read:
    case SYS_readv:
        head.kind = EVENT_INPUT, head.size = result;
        if (!KERNEL(SYS_fstat, arguments[0], &status) && is_same(&status, arena->input))
            log_event(context, head);
        return;
    case SYS_msync:
        return arguments[2] & MS_SYNC ? log_msync(context, head, arguments[0], arguments[1])
                                      : (void)0;
    case SYS_fsync:
    case SYS_fdatasync:
        return log_descriptor(context, head, arguments[0], EVENT_FILE_SYNC);
    case SYS_sync:
    case SYS_syncfs:
        head.kind = EVENT_FILE_SYNC;
        return log_note(context, head, NULL, "/", NULL, 0);
    case SYS_sendfile:
        return log_copy(context, head, arguments[0], NULL, result);
    case SYS_splice:
    case SYS_copy_file_range:
        return log_copy(context, head, arguments[2], (const uint64_t *)arguments[3], result);
    case SYS_ftruncate:
    case SYS_fallocate:
        return log_descriptor(context, head, arguments[0], EVENT_FILE_RESIZE);
    case SYS_open:
    case SYS_openat:
        return log_open(context, head, result, arguments[1 + (number == SYS_openat)]);
    case SYS_openat2:
        return log_open(context, head, result, *(const uint64_t *)arguments[2]);
    case SYS_creat:
        return log_open(context, head, result, O_CREAT | O_TRUNC);
    case SYS_truncate:
        return log_paths(context, head, EVENT_FILE_RESIZE, arguments, false);
    case SYS_rename:
    case SYS_renameat:
    case SYS_renameat2:
        return log_paths(context, head, EVENT_FILE_RENAME, arguments, number != SYS_rename);
    case SYS_link:
        return log_paths(context, head, EVENT_FILE_LINK, arguments, false);
    case SYS_linkat:
        return log_link(context, head, arguments);
    case SYS_symlink:
        return log_symlink(context, head, arguments[0], AT_FDCWD, arguments[1]);
    case SYS_symlinkat:
        return log_symlink(context, head, arguments[0], arguments[1], arguments[2]);
    case SYS_unlink:
    case SYS_rmdir:
    case SYS_unlinkat:
        return log_paths(context, head, EVENT_FILE_REMOVE, arguments, number == SYS_unlinkat);
    case SYS_mkdir:
    case SYS_mkdirat:
        return log_paths(context, head, EVENT_FOLDER_CREATE, arguments, number == SYS_mkdirat);
    }
}
