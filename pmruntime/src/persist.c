#include "stream.h"

void pmr_flush(const void *address, size_t length) { flush_lines(address, length); }

void pmr_drain(void) { fence(); }

void pmr_persist(const void *address, size_t length) {
    flush_lines(address, length);
    fence();
}

void pmr_copy(void *destination, const void *source, size_t length) {
    char *to = destination;
    const char *from = source;
    if (length == 0)
        return;
    /* The smallest non-temporal store is wider than a byte, so ragged ends use the cache. */
    if (!pmri_cpu.stream || ((uintptr_t)to | length) % WORD) {
        size_t head = pmri_cpu.stream ? min_size(length, -(uintptr_t)to % PMR_LINE) : length;
        size_t tail = (length - head) % PMR_LINE;
        memcpy(to, from, head);
        pmri_stream_lines(to + head, from + head, length - head - tail);
        memcpy(to + length - tail, from + length - tail, tail);
        flush_lines(to, head);
        flush_lines(to + length - tail, tail);
    } else {
        stream_bytes(to, from, length);
    }
}

void pmr_copy_persist(void *destination, const void *source, size_t length) {
    pmr_copy(destination, source, length);
    fence();
}
