/* What every engine computes in the same way. Freestanding, since the probe includes it. */
#ifndef BENTO_EVENTS_H
#define BENTO_EVENTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The numbers are those of bento/running/events/records.py. */
enum event_kind {
    EVENT_CLFLUSH,
    EVENT_CLFLUSHOPT,
    EVENT_CLWB,
    EVENT_SFENCE,
    EVENT_MFENCE,
    EVENT_LOCKED,
    EVENT_STORE,
    EVENT_VISIBLE_STORE,
    EVENT_SYSCALL,
    EVENT_OUTPUT,
    EVENT_MSYNC,
    EVENT_UNWATCHED,
    EVENT_CALL_ENTER,
    EVENT_CALL_RETURN,
    EVENT_INPUT,
    EVENT_SEND,
    EVENT_FILE_CREATE,
    EVENT_FILE_WRITE,
    EVENT_FILE_RESIZE,
    EVENT_FILE_SYNC,
    EVENT_FILE_RENAME,
    EVENT_FILE_LINK,
    EVENT_FILE_REMOVE,
    EVENT_FOLDER_CREATE,
    EVENT_FILE_SYMLINK,
    EVENT_FILE_ZERO,
    EVENT_FILE_EXCHANGE,
    EVENT_NODE_CREATE,
    EVENT_FILE_ATTRIBUTE,
    EVENT_FILE_UNDESCRIBED,
    EVENT_SYNC_ALL,
    EVENT_SYNC_TIME,
    EVENT_LOAD,
    EVENT_HOLD,
    EVENT_TRANSMIT,
    EVENT_RECEIVE,
    EVENT_CONNECT,
    EVENT_ACCEPT,
    EVENT_WAITED,
};

enum event_flag {
    FLAG_UNCHANGED = 1,
    FLAG_NON_TEMPORAL = 2,
    FLAG_STRING = 4,
    FLAG_LOCKED = 8,
    FLAG_KERNEL = 16,
    FLAG_DATA_ONLY = 32,
};

enum loss { LOST_ADDRESS, LOST_PATH, LOST_SPACE };

enum { LINE_BYTES = 64, PAGE_BYTES = 4096, MAX_STORE = 1 << 16, MAX_CALLERS = 40 };
enum { LONGEST_RANGE = 1 << 30, RED_ZONE = 128 };
#define GOLDEN_RATIO 0x9e3779b97f4a7c15

static inline uint64_t fold(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Never zero, which stands for a line that has not been flushed. */
static inline uint64_t hash_line(const volatile uint64_t *words) {
    uint64_t sum = 0, salt = 0x243f6a8885a308d3;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++, salt += GOLDEN_RATIO)
        sum += fold(words[i] ^ salt, 0xd1342543de82ef95);
    return sum ? sum : 1;
}

/* Call paths form a tree. A root is a traced instruction, and a child adds one return address. */
enum { PATH_SLOTS = 1 << 18, PATH_ROOT = 1 << 30, MAX_FRAME = 1 << 20 };
enum frame_base { FRAME_UNKNOWN, FRAME_SP, FRAME_BP };

struct path {
    uint64_t pc;     /* zero while the slot is free; written last */
    uint32_t parent; /* a slot, or PATH_ROOT plus the number of the code layout */
    uint32_t site;
    uint32_t base; /* with frame_size, where the caller's stack begins */
    int32_t frame_size;
    int32_t saved_bp; /* relative to the caller's stack; zero if rbp still has its value */
};

struct frame {
    uint64_t pc, sp, bp;
};

/* The slot that holds this path, or else the free one where it belongs. */
static inline uint32_t path_slot(const struct path *paths, uint32_t parent, uint64_t pc) {
    uint32_t slot = (uint32_t)fold(pc ^ (uint64_t)parent << 32, GOLDEN_RATIO);
    for (;; slot++) {
        const struct path *path = &paths[slot %= PATH_SLOTS];
        uint64_t held = __atomic_load_n(&path->pc, __ATOMIC_ACQUIRE);
        if (!held || (held == pc && path->parent == parent))
            return slot;
    }
}

/* Moves `frame` to its caller. False if there is none that can be trusted. */
static inline bool unwind(const struct path *path, struct frame *frame,
                          uint64_t (*read_word)(uint64_t address)) {
    uint64_t top = (path->base == FRAME_BP ? frame->bp : frame->sp) + path->frame_size;
    if (path->base == FRAME_UNKNOWN || top - frame->sp - 8 > MAX_FRAME)
        return false;
    if (path->saved_bp)
        frame->bp = read_word(top + path->saved_bp);
    frame->pc = read_word(top - 8);
    frame->sp = top;
    return frame->pc != 0;
}

#endif
