/* System calls without a C library. Errors are returned as negative numbers. */
#ifndef BENTO_KERNEL_H
#define BENTO_KERNEL_H

#include <asm/errno.h>
#include <asm/prctl.h>
#include <asm/unistd.h>
#include <linux/futex.h>
#include <linux/mman.h>

#include "events.h"

static inline long kernel(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = -1, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

static inline uint64_t segment_base(long which) {
    uint64_t base = 0;
    kernel(__NR_arch_prctl, which, (long)&base, 0, 0);
    return base;
}

/* rt_sigprocmask reads its argument before it rejects the unknown operation. */
static inline bool is_readable(uint64_t address) {
    return address >= PAGE_BYTES &&
           kernel(__NR_rt_sigprocmask, -1, address & -8, 0, sizeof(uint64_t)) != -EFAULT;
}

/* Returns early if `word` no longer holds `expected`. */
static inline long wait_on(uint32_t *word, uint32_t expected, long milliseconds) {
    long limit[2] = {0, milliseconds * 1000000};
    return kernel(__NR_futex, (long)word, FUTEX_WAIT, expected, (long)limit);
}

static inline void wake(uint32_t *word) { kernel(__NR_futex, (long)word, FUTEX_WAKE, 1, 0); }

#endif
