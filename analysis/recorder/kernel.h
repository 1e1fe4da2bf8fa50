/* System calls without a C library. Errors are returned as negative numbers. */
#ifndef BENTO_KERNEL_H
#define BENTO_KERNEL_H

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include "events.h"

/* The command's signals interrupt calls that are not its own, and in a private view any of them. */
static inline long call_kernel(long number, long a, long b, long c, long d, long e, long f) {
    long result;
    do {
        register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
        __asm__ volatile("syscall"
                         : "=a"(result)
                         : "a"(number), "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                         : "rcx", "r11", "memory");
    } while (result == -EINTR);
    return result;
}

#define KERNEL_PADDED(number, a, b, c, d, e, f, ...)                                               \
    call_kernel(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
/* The number, and up to six arguments. */
#define KERNEL(...) KERNEL_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

static inline bool is_error(long result) { return result < 0 && result > -PAGE_BYTES; }

/* Returns early if `word` no longer holds `expected`. */
static inline long wait_on(uint32_t *word, uint32_t expected, long milliseconds) {
    long limit[2] = {0, milliseconds * 1000000};
    return KERNEL(SYS_futex, word, FUTEX_WAIT, expected, limit);
}

static inline void wake(uint32_t *word) { KERNEL(SYS_futex, word, FUTEX_WAKE, 1); }

#endif
