/* A thread's side of its ring: records for the collector, and questions to it. */
#include <sys/socket.h>

#include "probe.h"

enum { NAP_MILLISECONDS = 200 };

struct arena *arena;
int kept_base;

void ring_doorbell(void) {
    __atomic_fetch_add(&arena->doorbell, 1, __ATOMIC_SEQ_CST);
    wake(&arena->doorbell);
}

static void wait_while(uint32_t *word, uint32_t value) {
    while (__atomic_load_n(word, __ATOMIC_ACQUIRE) == value)
        if (wait_on(word, value, NAP_MILLISECONDS) == -ETIMEDOUT &&
            KERNEL(SYS_kill, arena->collector, 0) == -ESRCH)
            KERNEL(SYS_exit_group, 2);
}

void refuse(const char *cause) {
    static uint32_t forever;
    if (!arena)
        KERNEL(SYS_exit_group, 2);
    if (!__atomic_exchange_n(&arena->is_refused, 1, __ATOMIC_SEQ_CST)) {
        append_text(arena->refusal + 1, cause + 1);
        __atomic_store_n(arena->refusal, *cause, __ATOMIC_RELEASE);
    }
    ring_doorbell();
    for (;;)
        wait_while(&forever, 0);
}

void request(struct context *context, enum need need) {
    __atomic_store_n(&context->ring->need, need, __ATOMIC_RELEASE);
    ring_doorbell();
    wait_while(&context->ring->need, need);
}

void make_room(struct context *context, size_t size) {
    const struct ring *ring = context->ring;
    uint64_t used = ring->head - __atomic_load_n(&ring->tail, __ATOMIC_ACQUIRE);
    if (used + size + RING_BYTES / 8 > RING_BYTES || arena->threads_held)
        request(context, NEED_ROOM);
    else if (used > RING_BYTES / 2)
        ring_doorbell();
    context->room = ring->head + size + (arena->may_hold ? arena->stride : RING_BYTES / 8);
}

void send_descriptor(struct context *context, int descriptor) {
    uint32_t sender = context->ring - arena->rings;
    struct {
        struct cmsghdr head;
        int descriptor;
    } rights = {
        {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS},
        descriptor};
    struct msghdr message = {.msg_iov = &(struct iovec){&sender, sizeof sender},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    KERNEL(SYS_sendmsg, kept_base + KEPT_SOCKET, &message, MSG_NOSIGNAL);
}

void log_event(struct context *context, struct record record) {
    publish(context, new_record(context, record, 0));
}

void log_loss(struct context *context, enum loss loss) {
    log_event(context, (struct record){.kind = RECORD_LOSS, .offset = loss});
}

/* A thread that is alone stays so until it starts another. If a holder dies, the collector frees
 * the lock. */
void lock_stores(struct context *context) {
    if (arena->rings_open == 1 || context->holds_store_lock)
        return;
    uint32_t own = context->ring - arena->rings + 1, holder = 0;
    for (unsigned attempts = 1; !__atomic_compare_exchange_n(
             &arena->store_lock, &holder, own, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);)
        while ((holder = __atomic_load_n(&arena->store_lock, __ATOMIC_RELAXED))) {
            back_off(attempts++);
            if (attempts % 1024 == 0)
                request(context, NEED_ROOM); /* does not return if the collector has gone */
        }
    context->holds_store_lock = true;
}

void unlock_stores(struct context *context) {
    if (context->holds_store_lock) {
        __atomic_store_n(&arena->storing, 0, __ATOMIC_RELEASE);
        __atomic_store_n(&arena->store_lock, 0, __ATOMIC_RELEASE);
    }
    context->holds_store_lock = false;
}
