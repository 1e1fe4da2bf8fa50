/* Which files get a window. The kernel names a file by its real, absolute path. */
#include "preload.h"

#include <fnmatch.h>
#include <limits.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

struct pattern {
    const char *text;
    /* The same pattern, with the start that exists already resolved to its real path. */
    const char *real_start, *rest;
};

static struct pattern *patterns;
static size_t pattern_count;
static locale_t c_locale;

static struct pattern resolve(char *text) {
    for (size_t length = strcspn(text, "*?[\\"); length > 0; length--) {
        char next = text[length];
        if (next != '/' && next != '\0')
            continue;
        text[length] = '\0';
        char *real = realpath(text, NULL);
        text[length] = next;
        if (real)
            return (struct pattern){text, strcmp(real, "/") ? real : "", text + length};
    }
    return (struct pattern){.text = text};
}

bool read_patterns(const char *lines) {
    char *copy = strdup(lines), *position;
    patterns = calloc(strlen(lines) / 2 + 1, sizeof *patterns);
    c_locale = newlocale(LC_ALL_MASK, "C", NULL);
    if (!copy || !patterns)
        return false;
    for (char *line = strtok_r(copy, "\r\n", &position); line;
         line = strtok_r(NULL, "\r\n", &position))
        patterns[pattern_count++] = resolve(line);
    return pattern_count > 0;
}

static bool matches(const struct pattern *pattern, const char *path) {
    if (pattern->real_start) {
        size_t length = strlen(pattern->real_start);
        if (!strncmp(path, pattern->real_start, length) &&
            !fnmatch(pattern->rest, path + length, 0))
            return true;
    }
    if (pattern->text[0] == '/')
        return !fnmatch(pattern->text, path, 0);
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/'))
        if (!fnmatch(pattern->text, slash + 1, 0))
            return true;
    return false;
}

bool descriptor_matches(int descriptor) {
    char path[PATH_MAX];
    if (!path_of_descriptor(descriptor, path))
        return false;
    /* In any other locale, fnmatch may allocate. */
    locale_t earlier = uselocale(is_in_handler() ? c_locale : NULL);
    bool found = false;
    for (size_t i = 0; i < pattern_count && !found; i++)
        found = matches(&patterns[i], path);
    uselocale(earlier);
    return found && (family->matched = true);
}
