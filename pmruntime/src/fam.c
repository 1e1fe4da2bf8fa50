#include "fam.h"

#include "cpu.h"
#include "words.h"

#include <immintrin.h>

#define DATA_MASK LOW_BITS(31)
#define ONE_VERSION (UINT64_C(1) << 62)
#define VERSION_MASK (3 * ONE_VERSION)
#define AVX2 __attribute__((target("avx2")))

/* A group shares one block of top bits. 28 pieces, not 31, make it whole vectors. */
enum { PIECE = 4, GROUP = 28, VECTOR = 4 };

size_t pmri_fam_blocks(size_t value_size) {
    size_t pieces = value_size / PIECE;
    return pieces + (pieces + GROUP - 1) / GROUP;
}

ALWAYS_INLINE void advance(uint64_t *block, uint32_t data) {
    uint64_t old = *block;
    store_word(block,
               ((old & VERSION_MASK) + ONE_VERSION) | (old & DATA_MASK) << 31 | (data & DATA_MASK));
}

/* The store functions return the top bits of pieces `first` to `count`. */
ALWAYS_INLINE uint32_t store_scalar(uint64_t *blocks, const char *value, size_t first,
                                    size_t count) {
    uint32_t top_bits = 0;
    for (size_t index = first; index < count; index++) {
        uint32_t piece;
        memcpy(&piece, value + index * PIECE, PIECE);
        advance(&blocks[index], piece);
        top_bits |= piece >> 31 << index;
    }
    return top_bits;
}

AVX2 static uint32_t store_avx2(uint64_t *blocks, const char *value, size_t count) {
    const __m256i data_mask = _mm256_set1_epi64x(DATA_MASK);
    uint32_t top_bits = 0;
    size_t index = 0;
    for (; index + VECTOR <= count; index += VECTOR) {
        __m128i pieces = _mm_loadu_si128((const void *)(value + index * PIECE));
        __m256i old = _mm256_load_si256((const void *)&blocks[index]);
        __m256i version = _mm256_add_epi64(old & _mm256_set1_epi64x((long long)VERSION_MASK),
                                           _mm256_set1_epi64x(ONE_VERSION));
        _mm256_store_si256((void *)&blocks[index], version |
                                                       _mm256_slli_epi64(old & data_mask, 31) |
                                                       (_mm256_cvtepu32_epi64(pieces) & data_mask));
        top_bits |= (uint32_t)_mm_movemask_ps(_mm_castsi128_ps(pieces)) << index;
    }
    return top_bits | store_scalar(blocks, value, index, count);
}

ALWAYS_INLINE void load_scalar(const uint64_t *blocks, char *value, size_t first, size_t count,
                               uint32_t top_bits) {
    for (size_t index = first; index < count; index++) {
        uint32_t piece = (uint32_t)(blocks[index] & DATA_MASK) | top_bits >> index << 31;
        memcpy(value + index * PIECE, &piece, PIECE);
    }
}

AVX2 static void load_avx2(const uint64_t *blocks, char *value, size_t count, uint32_t top_bits) {
    const __m256i low_halves = _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0);
    const __m128i data_mask = _mm_set1_epi32(DATA_MASK);
    size_t index = 0;
    for (; index + VECTOR <= count; index += VECTOR) {
        __m256i stored = _mm256_load_si256((const void *)&blocks[index]);
        __m128i data = _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(stored, low_halves));
        __m128i tops = _mm_sllv_epi32(_mm_set1_epi32((int)(top_bits >> index)),
                                      _mm_setr_epi32(31, 30, 29, 28));
        _mm_storeu_si128((void *)(value + index * PIECE), (data & data_mask) | (tops & ~data_mask));
    }
    load_scalar(blocks, value, index, count, top_bits);
}

void pmri_fam_store(uint64_t *blocks, const char *value, size_t value_size) {
    size_t pieces = value_size / PIECE;
    uint64_t *top_block = blocks + pieces;
    for (size_t first = 0; first < pieces; first += GROUP) {
        size_t count = min_size(GROUP, pieces - first);
        const char *group = value + first * PIECE;
        advance(top_block++, pmri_cpu.simd == PMR_SSE2
                                 ? store_scalar(blocks + first, group, 0, count)
                                 : store_avx2(blocks + first, group, count));
    }
}

void pmri_fam_load(const uint64_t *blocks, char *value, size_t value_size) {
    size_t pieces = value_size / PIECE;
    const uint64_t *top_block = blocks + pieces;
    for (size_t first = 0; first < pieces; first += GROUP) {
        size_t count = min_size(GROUP, pieces - first);
        uint32_t top_bits = (uint32_t)*top_block++;
        if (pmri_cpu.simd == PMR_SSE2)
            load_scalar(blocks + first, value + first * PIECE, 0, count, top_bits);
        else
            load_avx2(blocks + first, value + first * PIECE, count, top_bits);
    }
}

/* Bit v is set if some block has version v. */
static unsigned versions_present(const uint64_t *blocks, size_t value_size) {
    unsigned present = 0;
    for (size_t index = pmri_fam_blocks(value_size); index--;)
        present |= 1u << blocks[index] / ONE_VERSION;
    return present;
}

/* The newer of two versions that follow each other, 0 being newer than 3; otherwise -1. */
static int torn_version(unsigned present) {
    for (int version = 0; version < 4; version++)
        if (present == (1u << version | 1u << (version + 3) % 4))
            return version;
    return -1;
}

enum fam_state pmri_fam_state(const uint64_t *blocks, size_t value_size) {
    unsigned present = versions_present(blocks, value_size);
    if ((present & (present - 1)) == 0)
        return FAM_WHOLE;
    return torn_version(present) < 0 ? FAM_DAMAGED : FAM_TORN;
}

void pmri_fam_roll_back(uint64_t *blocks, size_t value_size) {
    int ahead = torn_version(versions_present(blocks, value_size));
    for (size_t index = 0; ahead >= 0 && index < pmri_fam_blocks(value_size); index++) {
        uint64_t block = blocks[index];
        if (block / ONE_VERSION == (uint64_t)ahead)
            store_word(&blocks[index],
                       ((block - ONE_VERSION) & ~DATA_MASK) | (block >> 31 & DATA_MASK));
    }
}
