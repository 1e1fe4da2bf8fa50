// FP-Tree's inner nodes: a B+-tree in DRAM from each leaf's lowest key to the leaf.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fptree {

struct leaf;

struct alignas(64) inner_node {
    static constexpr unsigned fanout = 32;

    uint64_t lows[fanout]; // the lowest key under each child; all ones past the last
    void *children[fanout];
    unsigned count = 0;

    inner_node() { std::fill_n(lows, fanout, UINT64_MAX); }

    // No branch depends on the key, since none could be predicted.
    unsigned position_of(uint64_t key) const {
        unsigned position = 0;
#pragma GCC unroll 5
        for (unsigned step = fanout / 2; step; step /= 2)
            position += step & -unsigned(lows[position + step] <= key);
        return std::min(position, count - 1);
    }

    void *child_for(uint64_t key) const { return children[position_of(key)]; }
};

// The first leaf added has the lowest key 0 and is never removed, so every key has a leaf.
class inner_nodes {
  public:
    inner_nodes() = default;
    inner_nodes(const inner_nodes &) = delete;
    ~inner_nodes();

    void add(uint64_t low, leaf *added);
    void remove(uint64_t low);

    leaf *leaf_for(uint64_t key) const {
        void *node = root;
        for (unsigned level = height; level; level--)
            node = static_cast<inner_node *>(node)->child_for(key);
        return static_cast<leaf *>(node);
    }

    inner_node *root = new inner_node;
    unsigned height = 1;
    // A descent that paused may go on only if this has not changed.
    uint64_t splits = 0;

  private:
    inner_node *add_under(inner_node *node, unsigned level, uint64_t low, void *child);
};

} // namespace fptree
