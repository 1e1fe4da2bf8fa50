#include "inner.hpp"

#include <memory_resource>
#include <sys/mman.h>
#include <vector>

namespace fptree {
namespace {

class huge_pages : public std::pmr::memory_resource {
    static constexpr std::align_val_t page{2 << 20};

    void *do_allocate(size_t bytes, size_t) override {
        void *memory = ::operator new(bytes, page);
        madvise(memory, bytes, MADV_HUGEPAGE);
        return memory;
    }
    void do_deallocate(void *memory, size_t, size_t) override { ::operator delete(memory, page); }
    bool do_is_equal(const memory_resource &other) const noexcept override {
        return this == &other;
    }
} pages;

// Shared by all trees, which must all be on one thread, and never returned to the system.
std::pmr::monotonic_buffer_resource fresh_nodes(&pages);
std::vector<void *> freed_nodes;

inner_node *child_at(const inner_node *node, unsigned position) {
    return static_cast<inner_node *>(node->children[position]);
}

void insert_at(inner_node *node, unsigned position, uint64_t low, void *child) {
    for (unsigned i = node->count++; i > position; i--) {
        node->lows[i] = node->lows[i - 1];
        node->children[i] = node->children[i - 1];
    }
    node->lows[position] = low;
    node->children[position] = child;
}

void erase_at(inner_node *node, unsigned position) {
    for (unsigned i = position + 1; i < node->count; i++) {
        node->lows[i - 1] = node->lows[i];
        node->children[i - 1] = node->children[i];
    }
    node->lows[--node->count] = UINT64_MAX;
}

inner_node *split_off_upper_half(inner_node *node) {
    constexpr unsigned half = inner_node::fanout / 2;
    auto *upper = new inner_node;
    std::copy_n(node->lows + half, half, upper->lows);
    std::copy_n(node->children + half, half, upper->children);
    std::fill_n(node->lows + half, half, UINT64_MAX);
    node->count = upper->count = half;
    return upper;
}

// Nodes are not merged: one goes when it is empty, and recovery builds them all anew.
void remove_under(inner_node *node, unsigned level, uint64_t low) {
    unsigned position = node->position_of(low);
    if (level > 1) {
        inner_node *child = child_at(node, position);
        remove_under(child, level - 1, low);
        if (child->count > 0) {
            node->lows[position] = child->lows[0];
            return;
        }
        delete child;
    }
    erase_at(node, position);
}

void destroy(inner_node *node, unsigned level) {
    for (unsigned i = 0; level > 1 && i < node->count; i++)
        destroy(child_at(node, i), level - 1);
    delete node;
}

} // namespace

void *inner_node::operator new(size_t size) {
    if (freed_nodes.empty())
        return fresh_nodes.allocate(size, alignof(inner_node));
    void *node = freed_nodes.back();
    freed_nodes.pop_back();
    return node;
}

void inner_node::operator delete(void *node) { freed_nodes.push_back(node); }

inner_nodes::~inner_nodes() { destroy(root, height); }

// Returns the node's new right neighbour, if it had to split.
inner_node *inner_nodes::add_under(inner_node *node, unsigned level, uint64_t low, void *child) {
    unsigned position = node->count ? node->position_of(low) + 1 : 0;
    if (level > 1) {
        inner_node *grown = add_under(child_at(node, position - 1), level - 1, low, child);
        if (!grown)
            return nullptr;
        low = grown->lows[0];
        child = grown;
    }
    inner_node *upper = node->count == inner_node::fanout ? split_off_upper_half(node) : nullptr;
    splits += upper != nullptr;
    if (position > node->count)
        insert_at(upper, position - node->count, low, child);
    else
        insert_at(node, position, low, child);
    return upper;
}

void inner_nodes::add(uint64_t low, leaf *added) {
    if (inner_node *upper = add_under(root, height, low, added)) {
        inner_node *lower = root;
        root = new inner_node;
        insert_at(root, 0, lower->lows[0], lower);
        insert_at(root, 1, upper->lows[0], upper);
        height++;
    }
}

void inner_nodes::remove(uint64_t low) { remove_under(root, height, low); }

} // namespace fptree
