/* Writing to a pool with non-temporal stores, or with plain ones where those are switched off.
 * Destinations are aligned to words. The barrier that follows is a STREAMED one. */
#pragma once

#include "cpu.h"
#include "words.h"

#include <emmintrin.h>

/* `destination` and `length` are multiples of a line. */
void pmri_stream_lines(char *destination, const char *source, size_t length);

/* Zeroes the words of a range that are not zero yet. It always uses non-temporal stores, so a zero
 * that the library wrote never lingers in the cache of a process that has died. */
void pmri_wipe(char *start, size_t length);

/* The length, in whole words, up to the last word of a range that is not zero. */
size_t pmri_written_length(const char *start, size_t length);

ALWAYS_INLINE void stream_word(char *destination, uint64_t word) {
    if (pmri_cpu.stream)
        _mm_stream_si64((long long *)destination, (long long)word);
    else
        store_word(destination, word);
}

/* Fills the last word up with zeros, and returns the end of it. */
ALWAYS_INLINE char *stream_bytes(char *destination, const char *source, size_t length) {
    size_t done = 0;
    for (; length - done >= WORD && (uintptr_t)(destination + done) % PMR_LINE; done += WORD)
        stream_word(destination + done, load_word(source + done));
    if (length - done >= PMR_LINE) {
        size_t whole_lines = (length - done) & -(size_t)PMR_LINE;
        pmri_stream_lines(destination + done, source + done, whole_lines);
        done += whole_lines;
    }
    for (; length - done >= WORD; done += WORD)
        stream_word(destination + done, load_word(source + done));
    if (done < length)
        stream_word(destination + done, load_partial_word(source + done, length - done));
    return destination + round_up(length, WORD);
}

/* A write-combining buffer that is full leaves in one piece, so finish the line. */
ALWAYS_INLINE void stream_padding(char *end) {
    for (; (uintptr_t)end % PMR_LINE; end += WORD)
        stream_word(end, 0);
}

/* For a word that has a line to itself. */
ALWAYS_INLINE void stream_lone_word(char *line, uint64_t word) {
    stream_word(line, word);
    stream_padding(line + WORD);
}

ALWAYS_INLINE void flush_streamed(const void *address, size_t length) {
    if (!pmri_cpu.stream)
        flush_lines(address, length);
}
