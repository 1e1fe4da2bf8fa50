/* The program around an index. docs/targets.md describes its commands. */
#ifndef TARGETS_DRIVER_H
#define TARGETS_DRIVER_H

#include <stdio.h>

#include "kv.h"

enum { INCONSISTENT = 1, BAD_INPUT = 2, LONGEST_SCAN = 1 << 16 };

/* bench/ycsb/operations.py writes these numbers and the layout of `operation`. */
enum action { READ, UPDATE, INSERT, SCAN, READ_MODIFY_WRITE, REMOVE };

struct operation {
    uint64_t key;
    uint64_t argument; /* a value, or a scan's length */
    uint64_t action;
};

struct script {
    const struct operation *operations;
    size_t count;
};

__attribute__((noreturn, format(printf, 2, 3))) void quit(int status, const char *format, ...);

/* Zeroed memory; quits when there is none. */
void *allocate(size_t count, size_t size);

/* Parses a whole decimal or 0x number. */
bool parse_number(const char *text, uint64_t *number);

/* False at the end of the file. `number` counts its lines. */
bool read_operation(FILE *file, const char *path, size_t *number, struct operation *operation);
struct script read_text_script(const char *path);
struct script map_binary_script(const char *path);

/* Each command returns only if it succeeds. `keys` sizes a new pool; 0 fits the scripts. */
void run_script(const char *pool_path, const char *script_path, uint64_t keys);
void run_shell(const char *pool_path, uint64_t keys);
void time_scripts(const char *pool_path, char **script_paths, int count, uint64_t keys);
void check_image(const char *image_path, const char *script_path);

#endif
