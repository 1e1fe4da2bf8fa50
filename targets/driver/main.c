#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

static const uint64_t MOST_KEYS = 1ull << 40;

static const char usage[] =
    "usage: PROGRAM run [--keys N] POOL SCRIPT    answer each line: put K V, get K, remove K, "
    "scan K N\n"
    "       PROGRAM shell [--keys N] POOL         the same, line by line from standard input\n"
    "       PROGRAM check IMAGE SCRIPT            judge a crash image of that run\n"
    "       PROGRAM time [--keys N] POOL FILE...  time files of generated operations";

void quit(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(status);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        quit(BAD_INPUT, "out of memory");
    return memory;
}

int main(int argc, char **argv) {
    const char *command = argc > 1 ? argv[1] : "";
    char **paths = argv + 2;
    int count = argc - 2;
    uint64_t keys = 0;
    if (count >= 2 && strcmp(paths[0], "--keys") == 0) {
        if (!parse_number(paths[1], &keys) || keys > MOST_KEYS)
            quit(BAD_INPUT, "--keys takes a number up to 2^40");
        paths += 2;
        count -= 2;
    }
    if (strcmp(command, "run") == 0 && count == 2)
        run_script(paths[0], paths[1], keys);
    else if (strcmp(command, "shell") == 0 && count == 1)
        run_shell(paths[0], keys);
    else if (strcmp(command, "check") == 0 && count == 2)
        check_image(paths[0], paths[1]);
    else if (strcmp(command, "time") == 0 && count >= 2)
        time_scripts(paths[0], paths + 1, count - 1, keys);
    else
        quit(BAD_INPUT, "%s", usage);
    return 0;
}
