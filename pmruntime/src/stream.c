#include "stream.h"

#include <immintrin.h>

static void stream_sse2(char *destination, const char *source, size_t length) {
    for (size_t at = 0; at < length; at += sizeof(__m128i))
        _mm_stream_si128((void *)(destination + at), _mm_loadu_si128((const void *)(source + at)));
}

__attribute__((target("avx2"))) static void stream_avx2(char *destination, const char *source,
                                                        size_t length) {
    for (size_t at = 0; at < length; at += sizeof(__m256i))
        _mm256_stream_si256((void *)(destination + at),
                            _mm256_loadu_si256((const void *)(source + at)));
}

__attribute__((target("avx512f"))) static void stream_avx512(char *destination, const char *source,
                                                             size_t length) {
    for (size_t at = 0; at < length; at += sizeof(__m512i))
        _mm512_stream_si512((void *)(destination + at), _mm512_loadu_si512(source + at));
}

void pmri_stream_lines(char *destination, const char *source, size_t length) {
    if (!pmri_cpu.stream)
        memcpy(destination, source, length);
    else if (pmri_cpu.simd == PMR_AVX512)
        stream_avx512(destination, source, length);
    else if (pmri_cpu.simd == PMR_AVX2)
        stream_avx2(destination, source, length);
    else
        stream_sse2(destination, source, length);
}

static bool is_zero_line(const char *line) {
    static const char zeros[PMR_LINE];
    return memcmp(line, zeros, PMR_LINE) == 0;
}

void pmri_wipe(char *start, size_t length) {
    char *end = start + length;
    while (start < end) {
        /* Read a line once, before writing it: a non-temporal store evicts it. */
        size_t piece = min_size(end - start, PMR_LINE - (uintptr_t)start % PMR_LINE);
        if (pmri_written_length(start, piece))
            for (size_t at = 0; at < piece; at += WORD)
                _mm_stream_si64((long long *)(start + at), 0);
        start += piece;
    }
}

size_t pmri_written_length(const char *start, size_t length) {
    while (length >= PMR_LINE && is_zero_line(start + length - PMR_LINE))
        length -= PMR_LINE;
    while (length && load_word(start + length - WORD) == 0)
        length -= WORD;
    return length;
}
