/* The function that a wrapper hides. All are looked up at start-up, since dlsym takes a lock. */
#pragma once

struct next_function {
    const char *name;
    void *_Atomic address;
};
void *next_address(struct next_function *function);
#define NEXT(function)                                                                             \
    ({                                                                                             \
        static struct next_function next                                                           \
            __attribute__((section("next_functions"), used, aligned(16))) = {.name = #function};   \
        (__typeof__(&function))next_address(&next);                                                \
    })
