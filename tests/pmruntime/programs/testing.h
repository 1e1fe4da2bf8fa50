/* Each program runs the case that its argument names, in the current folder. */
#pragma once

#include "common.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))
#define FAILS(status, call) EXPECT((call) == status)
#define OK(call) FAILS(PMR_OK, call)

#define EXPECT_BARRIERS(count, call)                                                               \
    do {                                                                                           \
        long before = barriers_seen;                                                               \
        OK(call);                                                                                  \
        EXPECT(barriers_seen - before == (count));                                                 \
    } while (0)

extern _Thread_local long barriers_seen;

#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void offer_##name(int argc, char **argv) {                 \
        if (argc == 2 && strcmp(argv[1], #name) == 0)                                              \
            chosen_case = name;                                                                    \
    }                                                                                              \
    static void name(void)

static void (*chosen_case)(void);

int main(void) {
    EXPECT(chosen_case);
    chosen_case();
}

static inline pmr_pool *fresh_pool(size_t size) {
    pmr_pool *pool;
    unlink("pool");
    OK(pmr_pool_create("pool", "test", size, PMR_POOL_ASSUME_PM, &pool));
    return pool;
}

static inline void run_threads(void *(*work)(void *), int count) {
    pthread_t threads[count];
    for (intptr_t index = 0; index < count; index++)
        EXPECT(pthread_create(&threads[index], NULL, work, (void *)index) == 0);
    for (int index = 0; index < count; index++)
        EXPECT(pthread_join(threads[index], NULL) == 0);
}

/* Calls `test` with each choice of instructions that this processor has. */
static inline void with_each_cpu(void (*test)(void)) {
    for (int choice = 0; choice < 3 * 3 * 2; choice++)
        if (pmr_cpu_set(&(pmr_cpu){choice % 3, choice / 3 % 3, choice / 9}) == PMR_OK)
            test();
}
