/* Starts a program under the probe, as execve would start it alone. Both the probe and the
 * collector use this, so it needs no library. */
#ifndef BENTO_EXEC_H
#define BENTO_EXEC_H

#include <stddef.h>
#include <stdint.h>

/* The probe cannot load it: it is set-user-ID, unreadable, or not for x86-64. */
enum { EXEC_NOT_FOLLOWED = 1 };
/* Each of five nested scripts adds an interpreter, its argument and its own name. */
enum { EXEC_SPARE_WORDS = 16 };

struct exec {
    int folder, flags; /* as for execveat */
    const char *path;
    char **arguments;   /* with EXEC_SPARE_WORDS of room before them */
    char **environment; /* with room for one more */
    int kept_base;
    uint32_t ring;
};

/* Returns minus an error number, or EXEC_NOT_FOLLOWED. */
long exec_under_probe(struct exec exec);

#endif
