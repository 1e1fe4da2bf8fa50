/* What system calls store to PM. Whatever this misses shows when bento replays the stores. */
#include <sys/socket.h>
#include <sys/uio.h>

#include "probe.h"

/* Of a call that is not known, this much is compared behind each argument that points to PM. */
enum { COMPARED_BYTES = 512, MAX_ROBUST_LOCKS = 2048 };

/* The argument that a call fills with as many bytes as it returns, or -1. */
static int filled_argument(const struct call *call) {
    switch (call->number) {
    case SYS_getrandom:
    case SYS_getcwd:
        return 0;
    case SYS_read:
    case SYS_pread64:
    case SYS_recvfrom:
    case SYS_getdents64:
    case SYS_readlink:
    case SYS_mq_timedreceive:
        return 1;
    }
    return -1;
}

static bool only_reads_memory(uint64_t number) {
    return number == SYS_write || number == SYS_pwrite64 || number == SYS_sendto ||
           number == SYS_msync || number == SYS_mmap || number == SYS_munmap ||
           number == SYS_mremap || number == SYS_mprotect || number == SYS_madvise ||
           number == SYS_mlock || number == SYS_munlock || number == SYS_brk ||
           number == SYS_clone || number == SYS_exit || number == SYS_exit_group;
}

/* The kernel marks the robust mutexes of a thread that ends, as the program cannot see. */
static void log_abandoned_locks(struct context *context, uint32_t site) {
    struct robust_list_head *address, head;
    size_t size;
    if (KERNEL(SYS_get_robust_list, 0, &address, &size) ||
        !copy_in(&head, (uint64_t)address, sizeof head))
        return;
    uint64_t entry = (uint64_t)head.list.next & -2;
    for (int i = 0; i < MAX_ROBUST_LOCKS && entry != (uint64_t)address; i++, entry &= -2) {
        uint64_t place = entry + head.futex_offset;
        const struct region *region = region_of(context, place, false);
        uint32_t word;
        if (region && region->is_pm && copy_in(&word, place, sizeof word) &&
            (word & FUTEX_TID_MASK) == (uint32_t)context->ring->tid) {
            struct record *record = new_record(context,
                                               (struct record){.kind = EVENT_STORE,
                                                               .flags = FLAG_KERNEL,
                                                               .site = site,
                                                               .mapping = region->mapping,
                                                               .offset = offset_in(region, place),
                                                               .size = sizeof word},
                                               sizeof word);
            *(uint32_t *)(record + 1) = (word & FUTEX_WAITERS) | FUTEX_OWNER_DIED;
            publish(context, record);
        }
        if (!copy_in(&entry, entry, sizeof entry))
            return;
    }
}

void expect_kernel_stores(struct context *context, const struct call *call, uint32_t site) {
    const uint64_t *arguments = call->arguments;
    int filled = filled_argument(call);
    if (!has_pm)
        return;
    if (call->number == SYS_exit || call->number == SYS_exit_group)
        log_abandoned_locks(context, site);
    if (filled >= 0)
        keep_first_contents(context, arguments[filled], arguments[filled] + arguments[filled + 1]);
    if (call->number == SYS_futex) {
        int operation = arguments[1] & FUTEX_CMD_MASK;
        if (operation >= FUTEX_WAKE_OP && operation != FUTEX_WAIT_BITSET &&
            operation != FUTEX_WAKE_BITSET) {
            keep_for_comparison(context, arguments[0], sizeof(uint32_t));
            keep_for_comparison(context, arguments[4], sizeof(uint32_t));
        }
        return;
    }
    /* A register that the call does not use may point to what another thread is storing to. */
    bool is_unknown = filled < 0 && !only_reads_memory(call->number) && call->number != SYS_readv &&
                      call->number != SYS_recvmsg && !arena->all_is_pm;
    for (int i = 0; is_unknown && i < (arena->rings_open == 1 ? 6 : 0); i++)
        if (next_pm(context, arguments[i], arguments[i] + 1) == arguments[i] &&
            is_readable(arguments[i]))
            keep_for_comparison(context, arguments[i], COMPARED_BYTES);
}

static void log_parts(struct context *context, struct record head, uint64_t parts, uint64_t count,
                      uint64_t size) {
    for (struct iovec part; size && count-- && copy_in(&part, parts, sizeof part);
         parts += sizeof part) {
        uint64_t start = (uint64_t)part.iov_base, used = part.iov_len < size ? part.iov_len : size;
        log_stores(context, head, start, start + used);
        size -= used;
    }
}

void log_kernel_stores(struct context *context, const struct call *call, long result,
                       uint32_t site) {
    const uint64_t *arguments = call->arguments, number = call->number;
    struct record head = {.site = site, .flags = FLAG_KERNEL};
    int filled = filled_argument(call);
    bool scatters = number == SYS_readv || number == SYS_preadv || number == SYS_preadv2 ||
                    number == SYS_process_vm_readv;
    bool receives = number == SYS_recvmsg || number == SYS_recvmmsg;
    bool has_filled =
        result > 0 &&
        (scatters || receives ||
         (filled >= 0 && next_pm(context, arguments[filled], arguments[filled] + result) <
                             arguments[filled] + result));
    if (!has_pm || !(has_filled || context->span_count))
        return;
    lock_stores(context);
    log_changes(context, head);
    if (has_filled && filled >= 0) {
        uint64_t room = arguments[filled + 1]; /* a datagram's length may be more */
        log_stores(context, head, arguments[filled],
                   arguments[filled] + ((uint64_t)result < room ? (uint64_t)result : room));
    } else if (has_filled && scatters) {
        log_parts(context, head, arguments[1], arguments[2], result);
    }
    for (long i = 0; has_filled && receives && i < (number == SYS_recvmsg ? 1 : result); i++) {
        const struct mmsghdr *message = (const struct mmsghdr *)arguments[1] + i;
        log_parts(context, head, (uint64_t)message->msg_hdr.msg_iov, message->msg_hdr.msg_iovlen,
                  number == SYS_recvmsg ? result : message->msg_len);
    }
    unlock_stores(context);
}
