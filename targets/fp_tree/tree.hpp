// FP-Tree (Oukid et al., SIGMOD 2016): unsorted, fingerprinted leaves in the pool, linked in key
// order, under inner nodes in DRAM that recovery rebuilds.
#pragma once

#include <bit>
#include <cstddef>
#include <emmintrin.h>

#include "heap.h"
#include "inner.hpp"
#include "kv.h"

namespace fptree {

constexpr unsigned slots = 40;
constexpr uint64_t all_slots = (uint64_t{1} << slots) - 1;

inline uint64_t hash(uint64_t key) { return (key ^ key >> 32) * 0x9e3779b97f4a7c15; }
inline uint8_t fingerprint(uint64_t key) { return hash(key) >> 56; }
inline uint64_t bit(unsigned slot) { return uint64_t{1} << slot; }

// Sets of slots are masks. All that a search needs first is in the leaf's first line.
struct alignas(LINE) leaf {
    uint8_t fingerprints[slots];
    uint64_t used;
    uint64_t next;
    uint64_t low; // it holds the keys from here up to the next leaf's `low`
    kv_pair pairs[slots];

    uint64_t candidates(uint64_t key) const {
        const auto *parts = reinterpret_cast<const __m128i *>(this);
        __m128i wanted = _mm_set1_epi8(fingerprint(key));
        auto matches = [&](int part) -> uint64_t {
            return _mm_movemask_epi8(_mm_cmpeq_epi8(parts[part], wanted));
        };
        return (matches(0) | matches(1) << 16 | matches(2) << 32) & used;
    }

    kv_pair *find(uint64_t key, uint64_t among) {
        for (; among; among &= among - 1)
            if (kv_pair &pair = pairs[std::countr_zero(among)]; pair.key == key)
                return &pair;
        return nullptr;
    }

    kv_pair *find(uint64_t key) { return find(key, candidates(key)); }

    // The pair must be durable already. The fingerprint need not be: recovery recomputes it.
    void publish(unsigned slot) {
        fingerprints[slot] = fingerprint(pairs[slot].key);
        store(&used, used | bit(slot));
    }
};
static_assert(offsetof(leaf, pairs) == LINE);

// A split takes three durable steps: write `upper`, link it in, and cut the old leaf down to the
// `staying` slots.
struct split {
    static constexpr size_t upper_bytes = offsetof(leaf, pairs) + slots / 2 * sizeof(kv_pair);

    uint64_t block; // 0 if the pool is full
    leaf *upper;
    uint64_t staying;
};

// Writes the upper half of a full leaf to a new one, which is not yet flushed.
split begin_split(kv &tree, const leaf &full);

} // namespace fptree

struct kv {
    struct heap heap = {};
    fptree::inner_nodes inner;
    uint64_t recovered_pairs = 0;

    ~kv() { heap_close(&heap); }
};
