/* Persistent structures in the styles of the research indexes, for every compiler and linker. */
#include "stepper.h"

#include <emmintrin.h>
#include <stdint.h>
#include <string.h>
#include <x86intrin.h>

#define OUT_OF_LINE __attribute__((noinline))

struct slot {
    uint64_t key, value, token;
};

OUT_OF_LINE static void flush(const void *address) {
    unsigned cpu;
    uint64_t start = __rdtscp(&cpu);
    _mm_clflush(address);
    while (__rdtscp(&cpu) - start < 2)
        ;
}

static void fence(void) { _mm_mfence(); }

static void persist(const void *address, size_t size) {
    const char *end = (const char *)address + size;
    fence();
    for (const char *line = (const char *)((uintptr_t)address & ~63ul); line < end; line += 64)
        _mm_clflush(line);
    fence();
}

CASE(commit_with_a_token) {
    struct slot *slot = (struct slot *)pm;
    slot->key = input;
    slot->value = ~input;
    flush(&slot->key);
    flush(&slot->value);
    fence();
    slot->token = 1;
    flush(&slot->token);
    fence();
    return (long)slot->value;
}

CASE(shift_sorted_keys) {
    volatile uint64_t *keys = (uint64_t *)pm;
    for (int i = 9; i > 0; i--) {
        keys[i] = keys[i - 1];
        if ((uintptr_t)&keys[i] % 64 == 0)
            persist((const void *)&keys[i], 64);
    }
    keys[0] = input;
    persist(pm, 8);
    return (long)keys[5];
}

CASE(copy_then_link) {
    memcpy(far, pm, 100 + input % 8);
    persist(far, 108);
    *(char **)pm = far;
    _mm_clflush(pm);
    shared[0]++;
    return *far;
}

CASE(dispatch) {
    long sum = 0;
    for (unsigned step = 0; step < 7; step++) {
        switch ((input + step) % 7) {
        case 0:
            _mm_clflush(pm);
            __attribute__((fallthrough));
        case 1:
            _mm_clflush(near);
            break;
        case 2:
            *(volatile char *)pm = (char)sum;
            __attribute__((fallthrough));
        case 3:
            _mm_clflush(far);
            sum += 3;
            break;
        case 4:
            _mm_stream_si32((int *)far, (int)sum);
            break;
        case 5:
            sum += __atomic_fetch_add(&shared[1], 5, __ATOMIC_SEQ_CST);
            break;
        default:
            _mm_sfence();
        }
    }
    return sum;
}

CASE(computed_goto) {
    static void *const steps[] = {&&first, &&second, &&done};
    volatile unsigned next = input % 2;
    goto *steps[next];
first:
    _mm_clflush(pm);
second:
    _mm_clflush(far);
    *(volatile char *)near = 1;
    next = 2;
    goto *steps[next];
done:
    return 0;
}

OUT_OF_LINE static long persist_chain(char *node, unsigned long depth) {
    if (depth == 0)
        return 1;
    *node = (char)depth;
    long below = persist_chain(node + 64, depth - 1);
    _mm_clflush(node);
    return below * 3 + *node;
}

CASE(recursion) { return persist_chain(pm, 2 + input % 2); }

CASE(variable_frame) {
    volatile char copy[8 + input % 8];
    copy[0] = *pm;
    _mm_clflush(pm);
    copy[1] = *far;
    _mm_clflush(far);
    *near = copy[0];
    return copy[1];
}

OUT_OF_LINE __attribute__((cold)) static void note_rare(void) { shared[2]++; }

CASE(cold_path) {
    _mm_clflush(pm);
    if (input % 2) {
        note_rare();
        _mm_clflush(near);
        *(volatile char *)far = 2;
    }
    _mm_clflush(far);
    _mm_sfence();
    return 0;
}

OUT_OF_LINE static void store_through(volatile long *target, const void *line) {
    _mm_clflush(line);
    *target = 1;
    _mm_sfence();
}

CASE(helper_given_stack_then_pool) {
    long local = 0;
    store_through(&local, pm);
    store_through((long *)far, pm);
    return local;
}
