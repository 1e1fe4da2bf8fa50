#include "kernels.h"

#include <cpuid.h>
#include <emmintrin.h>

#define SFENCE "sfence;"
#define MFENCE "mfence;"
#define CLFLUSH "clflush (%0);"
#define CLFLUSHOPT "clflushopt (%0);"
#define CLWB "clwb (%0);"
/* What the rewriter puts in the place of an mfence: the byte is below the red zone. */
#define LOCKED "sfence; lock notb -136(%%rsp);"

#define EXECUTE(text, address) __asm__ volatile(text : : "r"(address) : "memory")

static inline char *next_block(struct cursor *cursor) {
    if (cursor->random_state) {
        uint64_t state = cursor->random_state;
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        cursor->random_state = state;
        cursor->position = (size_t)(((__uint128_t)state * cursor->count) >> 64);
    } else if ((cursor->position += cursor->step) == cursor->count) {
        cursor->position = 0;
    }
    return cursor->base + cursor->position * cursor->block_bytes;
}

/* Each address depends on the previous load, so that no two misses overlap. */
static void chase(struct cursor *shared, size_t blocks) {
    struct cursor cursor = *shared;
    uint64_t zero = 0, loaded = 0;
    __asm__("" : "+r"(zero));
    while (blocks--)
        loaded = *(volatile uint64_t *)(next_block(&cursor) + (loaded & zero));
    *shared = cursor;
}

static void load(struct cursor *shared, size_t blocks) {
    struct cursor cursor = *shared;
    while (blocks--) {
        const volatile __m128i *part = (__m128i *)next_block(&cursor);
        for (size_t lines = cursor.block_bytes / LINE; lines; lines--, part += 4)
            part[0], part[1], part[2], part[3];
    }
    *shared = cursor;
}

static inline void fill_cached(char *line, __m128i value) {
    __m128i *part = (__m128i *)line;
    part[0] = part[1] = part[2] = part[3] = value;
}

static inline void fill_streaming(char *line, __m128i value) {
    __m128i *part = (__m128i *)line;
    _mm_stream_si128(part, value);
    _mm_stream_si128(part + 1, value);
    _mm_stream_si128(part + 2, value);
    _mm_stream_si128(part + 3, value);
}

/*
 * A writer fills a block, then executes `before`, `each` for every line, and `after`.
 * Columns: name, fill, before, each, after, CPU features.
 */
#define WRITERS(X)                                                                                 \
    X(store, fill_cached, "", "", "", 0)                                                           \
    X(stream, fill_streaming, "", "", SFENCE, 0)                                                   \
    X(clflush, fill_cached, "", CLFLUSH, "", 0)                                                    \
    X(clflush_sfence, fill_cached, "", CLFLUSH, SFENCE, 0)                                         \
    X(clflush_mfence, fill_cached, "", CLFLUSH, MFENCE, 0)                                         \
    X(clflushopt_sfence, fill_cached, "", CLFLUSHOPT, SFENCE, bit_CLFLUSHOPT)                      \
    X(clwb_sfence, fill_cached, "", CLWB, SFENCE, bit_CLWB)                                        \
    X(clwb_mfence, fill_cached, "", CLWB, MFENCE, bit_CLWB)                                        \
    X(clwb_sfence_sfence, fill_cached, "", CLWB, SFENCE SFENCE, bit_CLWB)                          \
    X(clwb_thrice_sfence, fill_cached, "", CLWB CLWB CLWB, SFENCE, bit_CLWB)                       \
    X(each_clwb_sfence, fill_cached, "", CLWB SFENCE, "", bit_CLWB)                                \
    X(sfence_clwb_sfence, fill_cached, SFENCE, CLWB, SFENCE, bit_CLWB)                             \
    X(sfence_clwb_mfence, fill_cached, SFENCE, CLWB, MFENCE, bit_CLWB)                             \
    X(locked_clwb_sfence, fill_cached, LOCKED, CLWB, SFENCE, bit_CLWB)

#define DEFINE_WRITER(name, fill, before, each, after, needs)                                      \
    static void name(struct cursor *shared, size_t blocks) {                                       \
        struct cursor cursor = *shared;                                                            \
        while (blocks--) {                                                                         \
            char *block = next_block(&cursor), *end = block + cursor.block_bytes;                  \
            for (char *line = block; line < end; line += LINE)                                     \
                fill(line, _mm_set1_epi64x((long long)blocks));                                    \
            EXECUTE(before, block);                                                                \
            for (char *line = block; sizeof(each) > 1 && line < end; line += LINE)                 \
                EXECUTE(each, line);                                                               \
            EXECUTE(after, block);                                                                 \
        }                                                                                          \
        *shared = cursor;                                                                          \
    }
WRITERS(DEFINE_WRITER)

#define LIST_WRITER(name, fill, before, each, after, needs) {#name, name, needs},
const struct kernel kernels[] = {
    {"chase", chase, 0},
    {"load", load, 0},
    WRITERS(LIST_WRITER){NULL, NULL, 0},
};
