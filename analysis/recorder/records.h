/* What an engine hands to the recorder, when it has found an event's place itself. */
#ifndef BENTO_RECORDS_H
#define BENTO_RECORDS_H

#include "events.h"

enum { MAX_PATH = 4096 };

/* Beside the kinds of the trace. */
enum { RECORD_CONTENT = 64, RECORD_LOSS, RECORD_THREAD, RECORD_WITHHELD };

/* Followed by a flush's hash, the bytes of a store or a send, or a struct file_note. */
struct record {
    uint64_t time; /* orders the records of different rings */
    uint64_t offset;
    uint32_t site, mapping, size;
    uint8_t kind, flags;
    uint16_t words; /* the length of the whole record */
};

struct identity {
    uint64_t device, inode;
};

static inline bool is_same(struct identity one, struct identity other) {
    return one.device == other.device && one.inode == other.inode;
}

/* Stands for the record's mapping. */
struct file_note {
    struct identity file;
    uint64_t length;    /* of the file */
    uint64_t read_back; /* so many bytes were written, and are to be read from the second path */
    bool keeps_path;    /* the path is left out: it is that of the file's last note */
    /* A path, which is empty for a file with no name; then a second path, or data. */
    char text[];
};

enum { LARGEST_RECORD = MAX_STORE + 5 * MAX_PATH };

/* What all threads of the command share. */
struct surroundings {
    struct identity input, output, errors; /* the command's standard streams */
    bool has_client;
    int32_t client_output;  /* a descriptor */
    uint32_t names_version; /* changes whenever a descriptor's path may have */
};

#endif
