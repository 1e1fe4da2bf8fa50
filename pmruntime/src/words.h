/* Sizes, and the 8-byte words that commit things. */
#pragma once

#include <pmruntime/persist.h>
#include <stdint.h>
#include <string.h>

#define WORD sizeof(uint64_t)
#define TOP_BIT (UINT64_C(1) << 63)
#define LOW_BITS(count) ((UINT64_C(1) << (count)) - 1)

/* Bounds every size, so that sums of a few cannot overflow. No mapping is larger. */
#define SIZE_LIMIT ((size_t)1 << 47)

static inline size_t round_up(size_t size, size_t power_of_two) {
    return (size + power_of_two - 1) & -power_of_two;
}

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

static inline uint64_t load_word(const void *address) {
    uint64_t word;
    memcpy(&word, address, WORD);
    return word;
}

/* The last, short word of a payload, filled up with zeros. */
static inline uint64_t load_partial_word(const char *bytes, size_t length) {
    uint64_t word = 0;
    while (length--)
        word = word << 8 | (unsigned char)bytes[length];
    return word;
}

/* One aligned store, which a crash cannot tear. */
static inline void store_word(void *address, uint64_t word) {
    *(volatile uint64_t *)address = word;
}

/* A sealed word is a 52-bit value, 11 check bits and a set top bit. So it is never mistaken for
 * unwritten memory, and rarely for damage. */
enum { SEALED_BITS = 52 };

static inline uint64_t seal(uint64_t value) {
    uint64_t check = (value + 1) * UINT64_C(0x9e3779b97f4a7c15) >> (SEALED_BITS + 1);
    return TOP_BIT | check << SEALED_BITS | value;
}

static inline uint64_t unseal(uint64_t word) { return word & LOW_BITS(SEALED_BITS); }
static inline bool is_sealed(uint64_t word) { return seal(unseal(word)) == word; }
static inline bool is_sealed_or_zero(uint64_t word) { return word == 0 || is_sealed(word); }

/* 64-bit FNV-1a. */
static inline uint64_t checksum(const void *bytes, size_t length) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t index = 0; index < length; index++)
        hash = (hash ^ ((const unsigned char *)bytes)[index]) * UINT64_C(0x100000001b3);
    return hash;
}
