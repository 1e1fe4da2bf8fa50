/* Each case jumps through a table between a clflush and a store that must stay behind it. The
 * table's first target fences, and only a later one stores. */
#include "stepper.h"

#define WRITE_DATA() (*(volatile long *)pm = 42, __builtin_ia32_clflush(pm))
#define TARGETS()                                                                                  \
    sync:                                                                                          \
    __builtin_ia32_sfence();                                                                       \
    return 0;                                                                                      \
    commit:                                                                                        \
    *(volatile long *)far = 1;                                                                     \
    return 1

CASE(with_a_hole) {
    static const void *const table[] = {&&sync, 0, &&commit};
    WRITE_DATA();
    goto *table[2 * (input & 1)];
    TARGETS();
}

CASE(with_a_foreign_entry) {
    static const void *const table[] = {&&sync, shared, &&commit};
    WRITE_DATA();
    goto *table[2 * (input & 1)];
    TARGETS();
}

CASE(with_a_negative_index) {
    static const void *const table[] = {&&commit, 0, &&sync};
    const void *const *volatile last = table + 2;
    WRITE_DATA();
    goto *last[-2 * (long)(input & 1)];
    TARGETS();
}

CASE(changed_while_running) {
    static const void *volatile table[] = {&&sync, &&sync};
    table[1] = &&commit;
    WRITE_DATA();
    goto *table[input & 1];
    TARGETS();
}

CASE(of_distances) {
    static const int table[] = {0, 0, 0, &&commit - &&sync};
    WRITE_DATA();
    goto *(&&sync + table[input & 3]);
    TARGETS();
}

CASE(with_no_bounds_check) {
    volatile long *words = (volatile long *)far;
    WRITE_DATA();
    switch (input) {
    case 0:
        __builtin_ia32_sfence();
        return 0;
    case 1:
        return words[1];
    case 2:
        return words[2] = 2;
    case 3:
        return words[3] = 5;
    case 4:
        return words[4] += 7;
    case 5:
        return words[5] = 1;
    default:
        __builtin_unreachable();
    }
}
