// FP-Tree's inner nodes: a B+-tree in DRAM from each leaf's lowest key to the leaf.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace fptree {

struct leaf;

struct alignas(64) inner_node {
    static constexpr unsigned fanout = 16; // two lines of keys

    uint64_t lows[fanout]; // the lowest key under each child; all ones past the last
    void *children[fanout];
    unsigned count = 0;

    inner_node() { std::fill_n(lows, fanout, UINT64_MAX); }

    // Nodes come from huge pages, so that a descent does not also wait for page walks.
    static void *operator new(size_t size);
    static void operator delete(void *node);

    // First the line, then the key in it. No comparison waits for another, and none is a branch.
    unsigned position_of(uint64_t key) const {
        if (key == UINT64_MAX) [[unlikely]]
            return count - 1;
        unsigned line = lows[8] <= key, position = 0;
        const uint64_t *near = lows + 8 * line;
#pragma GCC unroll 7
        for (unsigned i = 1; i < 8; i++)
            position += near[i] <= key;
        return 8 * line + position;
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
