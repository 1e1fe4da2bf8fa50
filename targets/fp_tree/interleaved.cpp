// Inserts that pause can meet in three ways:
//  - On a key. They queue for it, so each finds the last one's pair, and finds it durable.
//  - In a leaf. Each reserves its slot before it pauses.
//  - Across a split. Only a full leaf splits, which one with a reserved slot is not. An insert that
//    paused with no reservation starts again if its leaf may have split, or is splitting.
#include "interleaved.hpp"

#include <pmruntime/interleave.hpp>

#include "tree.hpp"

namespace fptree {
namespace {

using pmruntime::drain;
using pmruntime::operation;
using pmruntime::prefetch;

// The levels that are small enough to stay in the cache.
constexpr unsigned cached_levels = 3;

// Keys or leaves that share an entry of a table only wait or retry when they need not.
constexpr unsigned table_bits = 10;

struct key_queue {
    uint32_t arrived, served;
};

struct leaf_state {
    uint64_t reserved;
    uint64_t splits; // counts beginnings and ends, so it is odd during a split

    bool is_stable_since(uint64_t seen) const { return splits == seen && splits % 2 == 0; }
};

struct batch {
    kv &tree;
    const std::function<void(size_t)> &on_durable;
    bool all_fit = true;
    key_queue queues[1 << table_bits] = {};
    leaf_state states[1 << table_bits] = {};
};

size_t entry_for(uint64_t number) { return hash(number) >> (64 - table_bits); }

// A descent from the root, which can pause above each node that is likely to miss.
class descent {
  public:
    descent(const inner_nodes &inner, uint64_t key) : inner_(inner), key_(key) {
        for (unsigned level = 0; level < cached_levels && !has_arrived(); level++)
            step();
    }

    bool has_arrived() const { return levels_left_ == 0; }
    auto prefetch_node() const {
        return prefetch(node_, has_arrived() ? 1 : offsetof(inner_node, count));
    }
    leaf &found() const { return *static_cast<leaf *>(node_); }

    void step() {
        bool is_stale = splits_ != inner_.splits;
        node_ =
            is_stale ? inner_.leaf_for(key_) : static_cast<inner_node *>(node_)->child_for(key_);
        levels_left_ = is_stale ? 0 : levels_left_ - 1;
    }

  private:
    const inner_nodes &inner_;
    uint64_t key_, splits_ = inner_.splits;
    void *node_ = inner_.root;
    unsigned levels_left_ = inner_.height;
};

// Mostly one slot is chosen, and the scheduler loads that one.
prefetch prefetch_pairs(const leaf &node, uint64_t chosen) {
    for (; chosen & (chosen - 1); chosen &= chosen - 1)
        pmruntime::prefetch_now(&node.pairs[std::countr_zero(chosen)]);
    return prefetch(&node.pairs[chosen ? std::countr_zero(chosen) : 0]);
}

drain write_back(const void *line) {
    flush(line);
    return {};
}

operation get(const kv &tree, uint64_t key, std::optional<uint64_t> &value) {
    descent path(tree.inner, key);
    for (; !path.has_arrived(); path.step())
        co_await path.prefetch_node();
    co_await path.prefetch_node();
    uint64_t candidates = path.found().candidates(key);
    co_await prefetch_pairs(path.found(), candidates);
    const kv_pair *pair = path.found().find(key, candidates);
    value = pair ? std::optional(pair->value) : std::nullopt;
}

operation put(batch &shared, kv_pair pair, size_t index) {
    key_queue &queue = shared.queues[entry_for(pair.key)];
    for (uint32_t ticket = queue.arrived++; queue.served != ticket;)
        co_await drain();

    bool fits = true;
    for (;;) {
        descent path(shared.tree.inner, pair.key);
        for (; !path.has_arrived(); path.step())
            co_await path.prefetch_node();
        leaf &node = path.found();
        leaf_state &state = shared.states[entry_for(reinterpret_cast<uintptr_t>(&node))];
        uint64_t splits = state.splits;
        co_await path.prefetch_node();
        if (!state.is_stable_since(splits)) {
            co_await drain();
            continue;
        }

        uint64_t free = all_slots & ~node.used & ~state.reserved, reservation = free & -free;
        uint64_t candidates = node.candidates(pair.key);
        state.reserved |= reservation;
        prefetch needed = reservation ? prefetch_pairs(node, candidates | reservation)
                                      : prefetch(node.pairs, sizeof node.pairs);
        co_await needed;
        if (!reservation && !state.is_stable_since(splits))
            continue;

        if (kv_pair *existing = node.find(pair.key, candidates)) {
            state.reserved &= ~reservation;
            store(&existing->value, pair.value);
            co_await write_back(existing);
            break;
        }
        if (reservation) {
            unsigned slot = std::countr_zero(reservation);
            node.pairs[slot] = pair;
            co_await write_back(&node.pairs[slot]);
            node.publish(slot);
            state.reserved &= ~reservation;
            co_await write_back(&node);
            break;
        }
        if (node.used != all_slots) {
            co_await drain();
            continue;
        }
        split half = begin_split(shared.tree, node);
        if (!(fits = half.block))
            break;
        state.splits++;
        flush_range(half.upper, split::upper_bytes);
        co_await drain();
        store(&node.next, half.block);
        co_await write_back(&node);
        store(&node.used, half.staying);
        co_await write_back(&node);
        shared.tree.inner.add(half.upper->low, half.upper);
        state.splits++;
    }
    queue.served++;
    shared.all_fit &= fits;
    if (fits && shared.on_durable)
        shared.on_durable(index);
}

} // namespace

void get_interleaved(kv &tree, std::span<const uint64_t> keys,
                     std::span<std::optional<uint64_t>> values, size_t group_size) {
    auto start = [&](size_t i) { return get(tree, keys[i], values[i]); };
    pmruntime::interleave(keys.size(), group_size, start);
}

bool put_interleaved(kv &tree, std::span<const kv_pair> pairs, size_t group_size,
                     const std::function<void(size_t)> &on_durable) {
    batch shared{tree, on_durable};
    auto start = [&](size_t i) { return put(shared, pairs[i], i); };
    pmruntime::interleave(pairs.size(), group_size, start, [] { fence(); });
    return shared.all_fit;
}

} // namespace fptree
