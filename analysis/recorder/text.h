/* Building text without a C library. */
#ifndef BENTO_TEXT_H
#define BENTO_TEXT_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Each returns the new end of the text, where it has put a terminator. */
static inline char *append_text(char *to, const char *text) {
    size_t length = strlen(text);
    return (char *)memcpy(to, text, length + 1) + length;
}

static inline char *append_number(char *to, uint64_t number) {
    if (number >= 10)
        to = append_number(to, number / 10);
    *to++ = '0' + number % 10;
    *to = 0;
    return to;
}

static inline bool starts_with(const char *text, const char *start) {
    return strlen(text) >= strlen(start) && !memcmp(text, start, strlen(start));
}

#endif
