/* Passing errors on. Symbols that are shared inside the library begin with pmri_. */
#pragma once

#include <pmruntime/status.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        pmr_status tried = (call);                                                                 \
        if (tried != PMR_OK)                                                                       \
            return tried;                                                                          \
    } while (0)

pmr_status pmri_status_from_errno(int error);
