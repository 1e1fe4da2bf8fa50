// FP-Tree's plain operations, one at a time, and its recovery.
#include "tree.hpp"

#include <memory>

namespace fptree {
namespace {

constexpr char magic[] = "FPTREE01";

leaf *leaf_at(const kv &tree, uint64_t block) {
    return block ? static_cast<leaf *>(heap_at(&tree.heap, block)) : nullptr;
}

// Copies out the pairs whose keys are at least `from`, and returns the end of the copy.
kv_pair *collect(const leaf &source, uint64_t from, kv_pair *pairs) {
    for (uint64_t left = source.used; left; left &= left - 1)
        if (const kv_pair &pair = source.pairs[std::countr_zero(left)]; pair.key >= from)
            *pairs++ = pair;
    return pairs;
}

uint64_t slots_below(const leaf &source, uint64_t key) {
    uint64_t below = 0;
#pragma GCC unroll 8
    for (unsigned slot = slots; slot-- > 0;)
        below += below + (source.pairs[slot].key < key);
    return below & source.used;
}

// The key with half of the others below it. Unlike std::nth_element, this selection does not
// branch on each comparison, which made up most of the time of a split.
uint64_t median_key(const leaf &full) {
    for (uint64_t possible = all_slots;;) {
        unsigned slot = std::countr_zero(possible);
        uint64_t pivot = full.pairs[slot].key, below = slots_below(full, pivot);
        unsigned rank = std::popcount(below);
        if (rank == slots / 2)
            return pivot;
        possible &= rank > slots / 2 ? below : ~below & ~bit(slot);
    }
}

// Writes a leaf that nothing points to yet, with the `chosen` pairs of `source`.
uint64_t draft_leaf(kv &tree, uint64_t low, const leaf &source, uint64_t chosen) {
    uint64_t block = heap_allocate(&tree.heap, sizeof(leaf));
    if (leaf *draft = leaf_at(tree, block)) {
        unsigned count = 0;
        for (; chosen; chosen &= chosen - 1, count++) {
            draft->pairs[count] = source.pairs[std::countr_zero(chosen)];
            draft->fingerprints[count] = source.fingerprints[std::countr_zero(chosen)];
        }
        draft->used = bit(count) - 1;
        draft->next = source.next;
        draft->low = low;
    }
    return block;
}

// Unlinks a leaf, and with it its last pair. Its range falls to the one before it.
void drop(kv &tree, leaf &before, const leaf &dropped) {
    uint64_t block = before.next;
    commit(&before.next, dropped.next);
    heap_free(&tree.heap, block, sizeof(leaf));
}

const char *recover_leaf(leaf &node, const leaf *next) {
    if (node.used & ~all_slots)
        return "a leaf uses a slot that it does not have";
    if (next && next->low <= node.low)
        return "the leaves are out of order";
    // A split that stopped after linking the new leaf left its pairs in both.
    if (next && slots_below(node, next->low) != node.used)
        commit(&node.used, slots_below(node, next->low));
    if (slots_below(node, std::max<uint64_t>(node.low, 1)))
        return "a key is below its leaf's range";
    for (uint64_t left = node.used; left; left &= left - 1) {
        unsigned slot = std::countr_zero(left);
        uint64_t key = node.pairs[slot].key;
        if (node.fingerprints[slot] != fingerprint(key)) {
            node.fingerprints[slot] = fingerprint(key);
            persist_line(&node);
        }
        if (node.find(key) != &node.pairs[slot])
            return "a leaf holds a key twice";
    }
    return nullptr;
}

const char *start(kv &tree) {
    heap_sign(&tree.heap, magic);
    uint64_t &root = tree.heap.header->root;
    if (root) {
        for (uint64_t block = root; block; block = leaf_at(tree, block)->next)
            if (!heap_claim(&tree.heap, block, sizeof(leaf)))
                return "a leaf is not a valid block";
    } else if (uint64_t block = draft_leaf(tree, 0, leaf{}, 0)) {
        persist_draft(leaf_at(tree, block), LINE);
        commit(&root, block);
    } else {
        return "the pool is full";
    }
    if (leaf_at(tree, root)->low != 0)
        return "the first leaf does not start at the lowest key";
    for (leaf *node = leaf_at(tree, root), *next; node; node = next) {
        next = leaf_at(tree, node->next);
        if (const char *error = recover_leaf(*node, next))
            return error;
        tree.inner.add(node->low, node);
        tree.recovered_pairs += std::popcount(node->used);
    }
    return nullptr;
}

bool split_now(kv &tree, leaf &full) {
    auto [block, upper, staying] = begin_split(tree, full);
    if (!block)
        return false;
    persist_draft(upper, split::upper_bytes);
    commit(&full.next, block);
    commit(&full.used, staying);
    tree.inner.add(upper->low, upper);
    return true;
}

} // namespace

split begin_split(kv &tree, const leaf &full) {
    uint64_t low = median_key(full), staying = slots_below(full, low);
    uint64_t block = draft_leaf(tree, low, full, all_slots & ~staying);
    return {block, leaf_at(tree, block), staying};
}

} // namespace fptree

using namespace fptree;

const bool kv_ordered = true;

size_t kv_pool_bytes(uint64_t keys) { return (64 << 10) + keys / (slots / 2) * sizeof(leaf); }

kv *kv_open(pool pool, const char **error) {
    auto tree = std::make_unique<kv>();
    if ((*error = heap_open(&tree->heap, pool, magic)) || (*error = start(*tree)))
        return nullptr;
    return tree.release();
}

void kv_close(kv *tree) { delete tree; }

uint64_t kv_recovered_pairs(const kv *tree) { return tree->recovered_pairs; }

bool kv_get(kv *tree, uint64_t key, uint64_t *value) {
    const kv_pair *pair = tree->inner.leaf_for(key)->find(key);
    if (pair)
        *value = pair->value;
    return pair;
}

bool kv_put(kv *tree, uint64_t key, uint64_t value) {
    leaf *node = tree->inner.leaf_for(key);
    if (kv_pair *pair = node->find(key)) {
        commit(&pair->value, value);
        return true;
    }
    if (node->used == all_slots) {
        if (!split_now(*tree, *node))
            return false;
        node = tree->inner.leaf_for(key);
    }
    unsigned slot = std::countr_one(node->used);
    node->pairs[slot] = {key, value};
    persist_draft(&node->pairs[slot], sizeof(kv_pair));
    node->publish(slot);
    persist_line(node);
    return true;
}

bool kv_remove(kv *tree, uint64_t key) {
    leaf *node = tree->inner.leaf_for(key);
    const kv_pair *pair = node->find(key);
    if (!pair)
        return false;
    uint64_t rest = node->used & ~bit(pair - node->pairs);
    if (rest || node->low == 0) {
        commit(&node->used, rest);
    } else {
        tree->inner.remove(node->low);
        drop(*tree, *tree->inner.leaf_for(key), *node);
    }
    return true;
}

size_t kv_scan(kv *tree, uint64_t from, size_t limit, kv_pair *pairs) {
    size_t count = 0;
    for (const leaf *node = tree->inner.leaf_for(from); node && count < limit;
         node = leaf_at(*tree, node->next)) {
        kv_pair found[slots], *end = collect(*node, from, found);
        std::sort(found, end, [](const kv_pair &a, const kv_pair &b) { return a.key < b.key; });
        size_t taken = std::min<size_t>(end - found, limit - count);
        std::copy_n(found, taken, pairs + count);
        count += taken;
    }
    return count;
}
