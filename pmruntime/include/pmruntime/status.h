/* What every pmruntime call returns. The library never prints and never exits. */
#ifndef PMRUNTIME_STATUS_H
#define PMRUNTIME_STATUS_H

#define PMR_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* The numbers are stable. A failed call changes no stored data, unless it returns PMR_ERR_IO. */
typedef enum pmr_status {
    PMR_OK = 0,
    PMR_END = 1, /* not an error: there are no more entries */
    PMR_ERR_ARGUMENT = 2,
    PMR_ERR_SIZE = 3,
    PMR_ERR_FULL = 4,
    PMR_ERR_NOT_FOUND = 5,
    PMR_ERR_EXISTS = 6,
    PMR_ERR_LOCKED = 7,
    PMR_ERR_FOREIGN = 8,
    PMR_ERR_DAMAGED = 9,
    PMR_ERR_VERSION = 10,
    PMR_ERR_UNFORMATTED = 11,
    PMR_ERR_READ_ONLY = 12,
    PMR_ERR_PERMISSION = 13,
    PMR_ERR_NO_SPACE = 14,
    PMR_ERR_NO_MEMORY = 15,
    PMR_ERR_UNSUPPORTED = 16,
    /* The operation may or may not be durable. The pool refuses writes until it is reopened. */
    PMR_ERR_IO = 17,
    PMR_ERR_UNSAVED = 18,
    PMR_ERR_POWER_FAILED = 19 /* as for PMR_ERR_IO */
} pmr_status;

/* The constant's name, such as "PMR_ERR_FULL". Thread-safe. */
PMR_API const char *pmr_status_name(pmr_status status);

/* A phrase for people, such as "the log is full". Thread-safe. */
PMR_API const char *pmr_status_message(pmr_status status);

#ifdef __cplusplus
}
#endif

#endif
