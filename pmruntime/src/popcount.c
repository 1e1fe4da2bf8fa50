#include "popcount.h"

#include "cpu.h"
#include "words.h"

#include <immintrin.h>

ALWAYS_INLINE uint64_t count_by_words(const char *bytes, size_t length) {
    uint64_t bits = 0;
#pragma GCC unroll 4
    for (size_t at = 0; at < length / WORD; at++)
        bits += __builtin_popcountll(load_word(bytes + at * WORD));
    return bits + __builtin_popcountll(load_partial_word(bytes + (length & -WORD), length % WORD));
}

__attribute__((target("popcnt"))) static uint64_t count_popcnt(const char *bytes, size_t length) {
    return count_by_words(bytes, length);
}

__attribute__((target("avx512f,avx512vpopcntdq"))) static uint64_t count_avx512(const char *bytes,
                                                                                size_t length) {
    __m512i bits = _mm512_setzero_si512();
    for (; length >= sizeof bits; bytes += sizeof bits, length -= sizeof bits)
        bits += _mm512_popcnt_epi64(_mm512_loadu_si512(bytes));
    return _mm512_reduce_add_epi64(bits) + count_by_words(bytes, length);
}

uint64_t pmri_count_bits(const char *bytes, size_t length) {
    if (length >= 2 * PMR_LINE && pmri_cpu.simd == PMR_AVX512 &&
        __builtin_cpu_supports("avx512vpopcntdq"))
        return count_avx512(bytes, length);
    return __builtin_cpu_supports("popcnt") ? count_popcnt(bytes, length)
                                            : count_by_words(bytes, length);
}
