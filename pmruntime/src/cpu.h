/* The chosen flush and fence. They are inline so that a barrier costs no call.
 * The legacy flavour differs from the tuned one only in having no choice but clflush and mfence. */
#pragma once

#include <pmruntime/persist.h>
#include <stdint.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

#ifdef PMR_LEGACY
enum { IS_LEGACY = 1 };
#else
enum { IS_LEGACY = 0 };
#endif

/* For the benchmark: the cheapest fence that also holds later loads back, as a patch must. */
#ifdef PMR_ORDERED
#define TUNED_FENCE "sfence; lock notb -136(%%rsp)"
#else
#define TUNED_FENCE "sfence"
#endif

extern pmr_cpu pmri_cpu __attribute__((visibility("hidden")));

#define FLUSH_EACH(instruction, line, end)                                                         \
    for (; line < end; line += PMR_LINE)                                                           \
    __asm__ volatile(instruction " (%0)" : : "r"(line) : "memory")

ALWAYS_INLINE void flush_lines(const void *address, size_t length) {
    if (length == 0)
        return;
    uintptr_t line = (uintptr_t)address & -(uintptr_t)PMR_LINE;
    uintptr_t end = (uintptr_t)address + length;
    if (!IS_LEGACY && pmri_cpu.flush == PMR_CLWB)
        FLUSH_EACH("clwb", line, end);
    else if (!IS_LEGACY && pmri_cpu.flush == PMR_CLFLUSHOPT)
        FLUSH_EACH("clflushopt", line, end);
    else
        FLUSH_EACH("clflush", line, end);
}

ALWAYS_INLINE void fence(void) {
    /* AMD's older processors order clflush with mfence alone. */
    if (IS_LEGACY || pmri_cpu.flush == PMR_CLFLUSH)
        __asm__ volatile("mfence" : : : "memory");
    else
        __asm__ volatile(TUNED_FENCE : : : "memory");
}
