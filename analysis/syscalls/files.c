/* What system calls do to the command's streams, its sockets and the contents of its files. */
#include <linux/falloc.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "watched.h"

/* RWF_NOAPPEND and FALLOC_FL_WRITE_ZEROES are newer than some systems' headers. */
enum { IGNORES_APPEND = 0x20, WRITES_ZEROES = 0x80 };
enum { LONGEST_WRITE = 0x7ffff000 };

static int descriptor_of(const struct watched *watched) {
    return argument(&watched->call, ROLE_FD);
}

/* Standard output and error are no files of the command's, wherever they lead. */
static bool is_ordinary(const struct stat *status) {
    return S_ISREG(status->st_mode) && !is_same(identity_in(status), surroundings->output) &&
           !is_same(identity_in(status), surroundings->errors);
}

static void forget_names(void) {
    __atomic_fetch_add(&surroundings->names_version, 1, __ATOMIC_RELAXED);
}

/* Looks the path up only if the recorder may not have it. `size` bytes follow the note. */
static struct record *begin_descriptor_note(struct watched *watched, struct record head,
                                            size_t size) {
    struct file_place place;
    hold_others(watched, true);
    if (watched->named_version != surroundings->names_version) {
        watched->named_version = surroundings->names_version;
        watched->next_named = 0;
    }
    for (size_t i = 0; i < least(watched->next_named, NAMED_FILES); i++)
        if (is_same(watched->named[i], identity_in(&watched->before)))
            return begin_note(watched, head, &watched->before, NULL, size);
    watched->named[watched->next_named++ % NAMED_FILES] = identity_in(&watched->before);
    place.status = watched->before;
    name_descriptor(watched, descriptor_of(watched), &place);
    return begin_note(watched, head, &place.status, place.path, size);
}

/* An event of the call's descriptor. One of a range is recorded in parts, if it is long. */
static void log_range(struct watched *watched, struct record head, uint64_t size) {
    do {
        head.size = least(size, LONGEST_RANGE);
        end_record(watched, begin_descriptor_note(watched, head, 0), false);
        head.offset += head.size;
    } while ((size -= head.size));
}

static void log_descriptor(struct watched *watched, uint8_t kind, uint64_t offset) {
    log_range(watched, (struct record){.kind = kind, .offset = offset}, 0);
}

/* For bytes that never passed through the command's memory. The recorder reads them: closing a
 * descriptor here would release the command's locks on the file. */
static void log_read_back(struct watched *watched, uint64_t start, uint64_t size) {
    enum { LINK_BYTES = 64 };
    struct record head = {.kind = EVENT_FILE_WRITE, .offset = start};
    if (!size)
        return;
    struct record *record = begin_descriptor_note(watched, head, LINK_BYTES);
    note_in(record)->read_back = size;
    descriptor_link(after_path(note_in(record)), watched->tid ? watched->tid : KERNEL(SYS_gettid),
                    descriptor_of(watched));
    end_record(watched, record, true);
}

static void log_bytes(struct watched *watched, struct record *head, uint64_t start, uint64_t size) {
    for (bool is_send = head->kind == EVENT_SEND; size; start += head->size, size -= head->size) {
        head->size = least(size, MAX_STORE);
        struct record *record = is_send ? begin_record(watched, *head, head->size)
                                        : begin_descriptor_note(watched, *head, head->size);
        read_caller(watched, is_send ? (char *)(record + 1) : after_path(note_in(record)), start,
                    head->size);
        end_record(watched, record, false);
        head->offset += is_send ? 0 : head->size;
    }
}

static void log_parts(struct watched *watched, struct record *head, uint64_t parts, uint64_t size) {
    for (struct iovec part; size && read_caller(watched, &part, parts, sizeof part);
         parts += sizeof part, size -= least(part.iov_len, size))
        log_bytes(watched, head, (uint64_t)part.iov_base, least(part.iov_len, size));
}

/* The bytes that a call of EFFECT_WRITE took, wherever it has them. */
static void log_written(struct watched *watched, struct record head, uint64_t result) {
    const struct call *call = &watched->call;
    uint64_t messages = argument(call, ROLE_MESSAGES), message = argument(call, ROLE_MESSAGE);
    struct mmsghdr each;
    head.site = watched->site;
    if (has_argument(call, ROLE_DATA))
        log_bytes(watched, &head, argument(call, ROLE_DATA), result);
    else if (has_argument(call, ROLE_VECTOR))
        log_parts(watched, &head, argument(call, ROLE_VECTOR), result);
    else if (message && read_caller(watched, &each.msg_hdr, message, sizeof each.msg_hdr))
        log_parts(watched, &head, (uint64_t)each.msg_hdr.msg_iov, result);
    for (; messages && result-- && read_caller(watched, &each, messages, sizeof each);
         messages += sizeof each)
        log_parts(watched, &head, (uint64_t)each.msg_hdr.msg_iov, each.msg_len);
}

static uint64_t start_of_write(struct watched *watched, int flags, uint64_t size) {
    const struct call *call = &watched->call;
    uint64_t end = argument(call, ROLE_OFFSET_POINTER), offset = argument(call, ROLE_OFFSET);
    uint64_t given = argument(call, ROLE_WRITE_FLAGS);
    if (end)
        return read_caller(watched, &end, end, sizeof end), end - size;
    if (!has_argument(call, ROLE_OFFSET) || (int64_t)offset < 0)
        return descriptor_position(watched, descriptor_of(watched)) - size;
    if (!(given & RWF_APPEND) && (!(flags & O_APPEND) || given & IGNORES_APPEND))
        return offset;
    stat_descriptor(watched, descriptor_of(watched), &watched->before);
    return watched->before.st_size - size;
}

static void log_write(struct watched *watched, uint64_t result) {
    const struct stat *status = &watched->before;
    bool is_copy = effect_of(&watched->call) != EFFECT_WRITE;
    int descriptor = descriptor_of(watched);
    if (is_same(identity_in(status), surroundings->output) && descriptor != STDERR_FILENO) {
        log_plain(watched, (struct record){.kind = EVENT_OUTPUT, .size = result});
    } else if (S_ISSOCK(status->st_mode) && surroundings->has_client && !is_copy) {
        log_written(watched, (struct record){.kind = EVENT_SEND, .offset = watched->client_output},
                    result);
    } else if (S_ISBLK(status->st_mode)) {
        log_descriptor(watched, EVENT_FILE_UNDESCRIBED, watched->call.number);
    } else if (is_ordinary(status)) {
        int flags = descriptor_flags(watched, descriptor);
        uint64_t start = start_of_write(watched, flags, result);
        uint64_t given = argument(&watched->call, ROLE_WRITE_FLAGS);
        struct record head = {.kind = EVENT_FILE_WRITE, .offset = start};
        is_copy ? log_read_back(watched, start, result) : log_written(watched, head, result);
        head.kind = EVENT_FILE_SYNC;
        head.flags = (flags & O_SYNC) == O_SYNC || given & RWF_SYNC ? 0 : FLAG_DATA_ONLY;
        if (flags & O_DSYNC || given & (RWF_DSYNC | RWF_SYNC))
            log_range(watched, head, result);
    }
}

static void log_input(struct watched *watched, int descriptor, uint64_t size) {
    struct stat status;
    if (!surroundings->has_client && stat_descriptor(watched, descriptor, &status) &&
        is_same(identity_in(&status), surroundings->input))
        log_plain(watched, (struct record){.kind = EVENT_INPUT, .size = size});
}

/* Records the file's new length, if that has changed, and returns it. */
static uint64_t log_length(struct watched *watched) {
    off_t old = watched->before.st_size;
    stat_descriptor(watched, descriptor_of(watched), &watched->before);
    if (watched->before.st_size != old)
        log_descriptor(watched, EVENT_FILE_RESIZE, watched->before.st_size);
    return watched->before.st_size;
}

static void log_allocation(struct watched *watched) {
    const struct call *call = &watched->call;
    uint64_t mode = argument(call, ROLE_MODE), length = log_length(watched);
    uint64_t start = least(argument(call, ROLE_OFFSET), length);
    if (mode & (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE))
        log_read_back(watched, start, length - start);
    else if (mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE | WRITES_ZEROES) && start < length)
        log_range(watched, (struct record){.kind = EVENT_FILE_ZERO, .offset = start},
                  least(argument(call, ROLE_SIZE), length - start));
}

static void log_ioctl(struct watched *watched) {
    uint32_t request = argument(&watched->call, ROLE_REQUEST);
    struct file_clone_range range = {0};
    switch (request) {
    case FICLONERANGE:
        read_caller(watched, &range, argument(&watched->call, ROLE_DATA), sizeof range);
        __attribute__((fallthrough));
    case FICLONE: {
        uint64_t length = log_length(watched), start = least(range.dest_offset, length);
        uint64_t size = range.src_length ? least(range.src_length, length - start) : length - start;
        return log_read_back(watched, start, size);
    }
    case FS_IOC_SETFLAGS:
    case FS_IOC_FSSETXATTR:
        return log_descriptor(watched, EVENT_FILE_ATTRIBUTE, watched->before.st_mode);
    case FS_IOC_FIEMAP:
    case FIDEDUPERANGE:
        return;
    }
    if (_IOC_DIR(request) & _IOC_WRITE)
        log_descriptor(watched, EVENT_FILE_UNDESCRIBED, watched->call.number);
}

/* An event for each part of the call's range that is a shared mapping. */
static void log_mapped(struct watched *watched, uint8_t kind) {
    uint64_t start = argument(&watched->call, ROLE_START);
    uint64_t end = (start + argument(&watched->call, ROLE_SIZE) + PAGE_BYTES - 1) & -PAGE_BYTES;
    struct record head = {0};
    for (struct mapped mapped; start < end && find_mapped(watched, start, &mapped);
         start += head.size) {
        head.kind = kind == EVENT_FILE_SYNC && mapped.is_pm ? EVENT_MSYNC : kind;
        head.mapping = mapped.mapping, head.offset = mapped.offset;
        head.size = least(least(end, mapped.end) - start, LONGEST_RANGE);
        if (mapped.is_shared && (mapped.is_file || head.kind == EVENT_MSYNC))
            log_plain(watched, head);
    }
}

/* Outside the view, a sync of such a descriptor fails. */
static bool is_only_a_path(struct watched *watched) {
    int flags = descriptor_flags(watched, descriptor_of(watched));
    return (flags & (O_ACCMODE | IN_PLACE_OF_O_PATH)) == IN_PLACE_OF_O_PATH;
}

static void log_sync(struct watched *watched) {
    const struct call *call = &watched->call;
    uint64_t ticks = __builtin_ia32_rdtsc() - watched->started;
    struct record head = {.kind = effect_of(call) == EFFECT_SYNC ? EVENT_FILE_SYNC : EVENT_SYNC_ALL,
                          .flags = call->number == SYS_fdatasync ? FLAG_DATA_ONLY : 0};
    if (effect_of(call) == EFFECT_MSYNC)
        log_mapped(watched, EVENT_FILE_SYNC);
    else if (!has_argument(call, ROLE_FD))
        log_plain(watched, head);
    else if (effect_of(call) != EFFECT_WRITEBACK &&
             stat_descriptor(watched, descriptor_of(watched), &watched->before))
        is_only_a_path(watched) ? log_descriptor(watched, EVENT_FILE_UNDESCRIBED, call->number)
                                : log_range(watched, head, 0);
    log_plain(watched, (struct record){.kind = EVENT_SYNC_TIME, .offset = ticks});
}

static uint64_t open_flags(struct watched *watched) {
    uint64_t flags = argument(&watched->call, ROLE_OPEN_FLAGS);
    if (has_argument(&watched->call, ROLE_OPEN_HOW))
        read_caller(watched, &flags, argument(&watched->call, ROLE_OPEN_HOW), sizeof flags);
    return flags & O_PATH ? 0 : flags & (O_CREAT | O_EXCL | O_TRUNC | (O_TMPFILE & ~O_DIRECTORY));
}

static void log_open(struct watched *watched, int descriptor) {
    uint64_t flags = open_flags(watched);
    bool is_new = flags & O_TMPFILE || (flags & O_CREAT && !watched->before.st_mode);
    struct file_place place;
    if (!(is_new || flags & O_TRUNC) || !stat_descriptor(watched, descriptor, &place.status) ||
        !is_ordinary(&place.status))
        return;
    name_descriptor(watched, descriptor, &place);
    log_note(watched,
             is_new ? (struct record){.kind = EVENT_FILE_CREATE, .offset = place.status.st_mode}
                    : (struct record){.kind = EVENT_FILE_RESIZE},
             &place, "");
}

/* Others are held from before a change until its record, so that records are in the true order.
 * That is not for a call that may wait for them, as on a pipe. */
void before_file_call(struct watched *watched) {
    const struct call *call = &watched->call;
    struct stat *before = &watched->before, output;
    uint64_t flags;
    before->st_mode = before->st_ino = before->st_dev = 0;
    switch (effect_of(call)) {
    case EFFECT_WRITE ... EFFECT_IOCTL:
        if (has_argument(call, ROLE_FD) &&
            !stat_descriptor(watched, descriptor_of(watched), before))
            return;
        if (S_ISSOCK(before->st_mode) && surroundings->has_client)
            watched->client_output =
                KERNEL(SYS_fstat, surroundings->client_output, &output) ? 0 : output.st_size;
        if (has_argument(call, ROLE_SOURCE) && call->number != SYS_copy_file_range)
            return;
        return hold_others(watched, is_ordinary(before) || has_argument(call, ROLE_PATH));
    case EFFECT_OPEN:
        flags = open_flags(watched);
        hold_others(watched, flags != 0);
        if (flags & (O_CREAT | O_TRUNC) && !(flags & O_EXCL) && stat_path(watched, 0, before))
            hold_others(watched, S_ISREG(before->st_mode) && flags & O_TRUNC);
        return;
    case EFFECT_UNLINK:
    case EFFECT_RMDIR:
        hold_others(watched, true);
        stat_path(watched, AT_SYMLINK_NOFOLLOW, before);
        return;
    case EFFECT_MKDIR ... EFFECT_RENAME:
    case EFFECT_BIND ... EFFECT_REMOVEXATTR:
        return hold_others(watched, true);
    case EFFECT_SYNC ... EFFECT_WRITEBACK:
        watched->started = __builtin_ia32_rdtsc();
        return;
    default:
        return;
    }
}

void after_file_call(struct watched *watched, long result) {
    const struct call *call = &watched->call;
    switch (effect_of(call)) {
    case EFFECT_READ:
        if (!has_argument(call, ROLE_MESSAGES) &&
            (!has_argument(call, ROLE_OFFSET) || (int64_t)argument(call, ROLE_OFFSET) < 0) &&
            (has_argument(call, ROLE_OFFSET) || !(argument(call, ROLE_FLAGS) & MSG_PEEK)))
            log_input(watched, descriptor_of(watched), result);
        return;
    case EFFECT_WRITE ... EFFECT_VMSPLICE:
        if (effect_of(call) == EFFECT_COPY && call->number != SYS_tee)
            log_input(watched, argument(call, ROLE_SOURCE), result);
        return result ? log_write(watched, result) : (void)0;
    case EFFECT_OPEN:
        /* It may be a known file by another name, or a new one with an old inode. */
        forget_names();
        return log_open(watched, result);
    case EFFECT_TRUNCATE:
        if (has_argument(call, ROLE_PATH))
            log_name_change(watched);
        else if (is_ordinary(&watched->before))
            log_descriptor(watched, EVENT_FILE_RESIZE, argument(call, ROLE_SIZE));
        return;
    case EFFECT_ALLOCATE:
        return is_ordinary(&watched->before) ? log_allocation(watched) : (void)0;
    case EFFECT_IOCTL:
        if (is_ordinary(&watched->before) || S_ISDIR(watched->before.st_mode))
            log_ioctl(watched);
        return;
    case EFFECT_ADVISE:
        if ((int)argument(call, ROLE_REQUEST) == MADV_REMOVE)
            log_mapped(watched, EVENT_FILE_ZERO);
        return;
    case EFFECT_MKDIR ... EFFECT_BIND:
        forget_names();
        return log_name_change(watched);
    case EFFECT_CHMOD ... EFFECT_REMOVEXATTR:
        return log_name_change(watched);
    case EFFECT_SYNC ... EFFECT_WRITEBACK:
        if (effect_of(call) != EFFECT_MSYNC || argument(call, ROLE_FLAGS) & MS_SYNC)
            log_sync(watched);
        return;
    case EFFECT_MOUNT:
        return log_undescribed(watched, NULL);
    default:
        return;
    }
}

bool found_no_space(struct watched *watched, long result) {
    const struct call *call = &watched->call;
    /* Calls that concern no file give ENOSPC for other things, such as protection keys. */
    if (result == -ENOSPC || result == -EDQUOT)
        return has_argument(call, ROLE_FD) || has_argument(call, ROLE_PATH);
    /* The write that fills a disk is only cut short. */
    if (effect_of(call) != EFFECT_WRITE || result <= 0 || result == LONGEST_WRITE)
        return false;
    uint64_t parts = argument(call, ROLE_VECTOR), count = parts ? argument(call, ROLE_SIZE) : 0;
    uint64_t given = has_argument(call, ROLE_DATA) ? argument(call, ROLE_SIZE) : 0;
    for (struct iovec part; count-- && read_caller(watched, &part, parts, sizeof part);
         parts += sizeof part)
        given += part.iov_len;
    struct stat status;
    return (uint64_t)result < given && stat_descriptor(watched, descriptor_of(watched), &status) &&
           S_ISREG(status.st_mode);
}
