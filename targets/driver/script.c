/* Reading operations: from text that people write, and from the YCSB suite's binary files. */
#define _GNU_SOURCE
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver.h"

static const char BINARY_MAGIC[8] = "KVOPS001";
static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";
static const char SPACES[] = " \t\r\n";

static const struct {
    const char *word;
    enum action action;
    bool has_argument;
} verbs[] = {
    {"put", INSERT, true}, {"get", READ, false}, {"remove", REMOVE, false}, {"scan", SCAN, true}};

bool parse_number(const char *text, uint64_t *number) {
    if (!text || !isdigit((unsigned char)*text))
        return false;
    char *end;
    errno = 0;
    *number = strtoull(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    return errno == 0 && *end == '\0';
}

static const char *fault_in(const struct operation *operation) {
    if (operation->action > REMOVE)
        return "unknown operation";
    if (operation->key == 0)
        return "a key cannot be 0";
    if (operation->action == SCAN && !kv_ordered)
        return "this index cannot scan";
    if (operation->action == SCAN && operation->argument > LONGEST_SCAN)
        return "a scan returns at most 65536 pairs";
    return NULL;
}

/* Continues the caller's strtok. */
static const char *parse_operation(const char *word, struct operation *operation) {
    for (size_t i = 0; i < sizeof verbs / sizeof *verbs; i++) {
        *operation = (struct operation){.action = verbs[i].action};
        if (strcasecmp(word, verbs[i].word) == 0 &&
            parse_number(strtok(NULL, SPACES), &operation->key) &&
            (!verbs[i].has_argument || parse_number(strtok(NULL, SPACES), &operation->argument)) &&
            !strtok(NULL, SPACES))
            return fault_in(operation);
    }
    return "expected put KEY VALUE, get KEY, remove KEY or scan KEY COUNT, with 64-bit numbers";
}

bool read_operation(FILE *file, const char *path, size_t *number, struct operation *operation) {
    static char *line;
    static size_t room;
    for (ssize_t length; (length = getline(&line, &room, file)) >= 0;) {
        ++*number;
        if (memchr(line, '\0', length) || strcspn(line, "\r") + 2 < (size_t)length)
            quit(BAD_INPUT, "%s:%zu: expected UTF-8 text with LF or CRLF line ends", path, *number);
        line[strcspn(line, "#")] = '\0';
        size_t mark = sizeof BYTE_ORDER_MARK - 1;
        char *word = strtok(line + (strncmp(line, BYTE_ORDER_MARK, mark) == 0 ? mark : 0), SPACES);
        if (!word)
            continue;
        const char *error = parse_operation(word, operation);
        if (error)
            quit(BAD_INPUT, "%s:%zu: %s", path, *number, error);
        return true;
    }
    if (!feof(file))
        quit(BAD_INPUT, "%s: %s", path, strerror(errno));
    return false;
}

struct script read_text_script(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file)
        quit(BAD_INPUT, "%s: %s", path, strerror(errno));
    struct operation *operations = NULL, next;
    size_t count = 0, room = 0, number = 0;
    while (read_operation(file, path, &number, &next)) {
        if (count == room &&
            !(operations = reallocarray(operations, room = 2 * room + 64, sizeof *operations)))
            quit(BAD_INPUT, "out of memory");
        operations[count++] = next;
    }
    fclose(file);
    return (struct script){operations, count};
}

struct script map_binary_script(const char *path) {
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0 || fstat(file, &status) != 0)
        quit(BAD_INPUT, "%s: %s", path, strerror(errno));
    size_t bytes = status.st_size;
    const char *start = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
    close(file);
    if (start == MAP_FAILED || bytes % sizeof(struct operation) != sizeof BINARY_MAGIC ||
        memcmp(start, BINARY_MAGIC, sizeof BINARY_MAGIC) != 0)
        quit(BAD_INPUT, "%s: not a file of operations", path);
    struct script script = {(const void *)(start + sizeof BINARY_MAGIC),
                            bytes / sizeof(struct operation)};
    for (size_t i = 0; i < script.count; i++)
        if (fault_in(&script.operations[i]))
            quit(BAD_INPUT, "%s: operation %zu: %s", path, i + 1, fault_in(&script.operations[i]));
    return script;
}
