/* The memory that a system call writes. Whatever this misses shows when bento replays the stores.
 */
#include <linux/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "watched.h"

/* An ioctl that is older than sizes in their numbers writes no more than this. */
enum { OLD_IOCTL_BYTES = 64 };

static bool applies(const struct call *call, const struct syscall_output *output) {
    uint32_t request = argument(call, ROLE_REQUEST) & describe_syscall(call->number)->request_mask;
    for (size_t i = 0; i < output->request_count; i++)
        if (syscall_requests[output->first_request + i] == request)
            return true;
    return output->request_count == 0;
}

static void visit_parts(struct watched *watched, enum output output, uint64_t parts, uint64_t count,
                        uint64_t size) {
    struct iovec part;
    for (count = least(count, UIO_MAXIOV);
         size && count-- && read_caller(watched, &part, parts, sizeof part); parts += sizeof part) {
        note_output(watched, output, (uint64_t)part.iov_base, least(part.iov_len, size));
        size -= least(part.iov_len, size);
    }
}

static void expect_message(struct watched *watched, uint64_t address) {
    struct msghdr message;
    if (!read_caller(watched, &message, address, sizeof message))
        return;
    note_output(watched, MAY_CHANGE_SOME, address, sizeof message);
    note_output(watched, MAY_CHANGE_SOME, (uint64_t)message.msg_name, message.msg_namelen);
    note_output(watched, MAY_CHANGE_SOME, (uint64_t)message.msg_control, message.msg_controllen);
    visit_parts(watched, MAY_FILL, (uint64_t)message.msg_iov, message.msg_iovlen, UINT64_MAX);
}

/* The most that is written, for the extents that are one range. */
static uint64_t room_of(struct watched *watched, const struct syscall_output *output) {
    const struct call *call = &watched->call;
    uint64_t size = argument(call, ROLE_SIZE);
    uint32_t request = argument(call, ROLE_REQUEST), length = 0;
    switch (output->extent) {
    case EXTENT_SIZE:
        return (uint64_t)(uint32_t)size * output->unit;
    case EXTENT_RESULT:
        return least(size, UINT32_MAX) * output->unit;
    case EXTENT_TEXT:
        return sizeof(long) + least(size, UINT32_MAX);
    case EXTENT_BITS:
        return ((uint32_t)size + 63ull) / 64 * 8;
    case EXTENT_PAGES:
        return (size + PAGE_BYTES - 1) / PAGE_BYTES;
    case EXTENT_LENGTH:
        read_caller(watched, &length, call->arguments[output->argument + 1], sizeof length);
        return length;
    case EXTENT_REQUEST:
        return _IOC_DIR(request) & _IOC_READ ? _IOC_SIZE(request)
               : _IOC_DIR(request)           ? 0
                                             : OLD_IOCTL_BYTES;
    }
    return output->unit;
}

static void expect(struct watched *watched, const struct syscall_output *output, uint64_t start) {
    uint64_t count = least((uint32_t)argument(&watched->call, ROLE_SIZE), UIO_MAXIOV);
    switch (output->extent) {
    case EXTENT_VECTOR:
        return visit_parts(watched, MAY_FILL, start, count, UINT64_MAX);
    case EXTENT_CLONE: /* after the flags: pidfd, child_tid and parent_tid */
        for (uint64_t i = 1, place; i <= 3; i++)
            if (read_caller(watched, &place, start + i * sizeof place, sizeof place))
                note_output(watched, MAY_CHANGE_SOME, place, sizeof(int));
        return;
    case EXTENT_MESSAGE:
        return expect_message(watched, start);
    case EXTENT_MESSAGES:
        for (; count--; start += sizeof(struct mmsghdr)) {
            if (effect_of(&watched->call) == EFFECT_READ)
                expect_message(watched, start);
            note_output(watched, MAY_CHANGE_SOME, start + offsetof(struct mmsghdr, msg_len),
                        sizeof(unsigned));
        }
        return;
    }
    bool fills = output->extent == EXTENT_RESULT || output->extent == EXTENT_TEXT;
    note_output(watched, fills ? MAY_FILL : MAY_CHANGE_SOME, start, room_of(watched, output));
}

static void confirm(struct watched *watched, const struct syscall_output *output, uint64_t start,
                    uint64_t result) {
    const struct call *call = &watched->call;
    struct mmsghdr each;
    switch (output->extent) {
    case EXTENT_TEXT:
    case EXTENT_RESULT: /* a datagram's length may be more than there is room for */
        result = result * output->unit + (output->extent == EXTENT_TEXT ? sizeof(long) : 0);
        return note_output(watched, HAS_FILLED, start, least(result, room_of(watched, output)));
    case EXTENT_VECTOR:
        if (effect_of(call) != EFFECT_VMSPLICE ||
            (descriptor_flags(watched, argument(call, ROLE_FD)) & O_ACCMODE) == O_RDONLY)
            visit_parts(watched, HAS_FILLED, start, argument(call, ROLE_SIZE), result);
        return;
    case EXTENT_MESSAGE:
        if (read_caller(watched, &each.msg_hdr, start, sizeof each.msg_hdr))
            visit_parts(watched, HAS_FILLED, (uint64_t)each.msg_hdr.msg_iov,
                        each.msg_hdr.msg_iovlen, result);
        return;
    case EXTENT_MESSAGES:
        for (; effect_of(call) == EFFECT_READ && result-- &&
               read_caller(watched, &each, start, sizeof each);
             start += sizeof each)
            visit_parts(watched, HAS_FILLED, (uint64_t)each.msg_hdr.msg_iov,
                        each.msg_hdr.msg_iovlen, each.msg_len);
    }
}

/* `result` is negative before the call. */
static void visit_outputs(struct watched *watched, long result) {
    const struct call *call = &watched->call;
    const struct syscall_output *outputs = describe_syscall(call->number)->outputs;
    for (size_t i = 0; i < MAX_OUTPUTS && outputs[i].extent; i++) {
        uint64_t start = call->arguments[outputs[i].argument];
        if (start && applies(call, &outputs[i]))
            result < 0 ? expect(watched, &outputs[i], start)
                       : confirm(watched, &outputs[i], start, result);
    }
}

void expect_outputs(struct watched *watched) { visit_outputs(watched, -1); }

void confirm_outputs(struct watched *watched, long result) {
    if (result >= 0)
        visit_outputs(watched, result);
}
