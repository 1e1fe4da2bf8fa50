/* Registers functions for stepper.c to execute one instruction at a time. */
#pragma once

/* `near` is `pm` + 8 and `far` is `pm` + 128, which the function's code cannot know. */
typedef long case_function(char *pm, unsigned long input, char *near, char *far);

struct step_case {
    const char *name;
    case_function *function;
};

/* Ordinary memory that other threads could see. */
extern unsigned long shared[64];

#define UNUSED __attribute__((unused))
#define CASE(name)                                                                                 \
    static case_function name;                                                                     \
    static struct step_case name##_case __attribute__((used, section("cases"))) = {#name, name};   \
    static long name(UNUSED char *pm, UNUSED unsigned long input, UNUSED char *near,               \
                     UNUSED char *far)
