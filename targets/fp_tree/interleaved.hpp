// FP-Tree's lookups and inserts, a group at a time. No other call on the tree may be running.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "kv.h"

namespace fptree {

void get_interleaved(kv &tree, std::span<const uint64_t> keys,
                     std::span<std::optional<uint64_t>> values, size_t group_size);

// Inserts or updates; pairs with the same key take effect in order. `on_durable`, if there is one,
// gets each pair's index once the pair is durable. Returns false if some did not fit in the pool.
bool put_interleaved(kv &tree, std::span<const kv_pair> pairs, size_t group_size,
                     const std::function<void(size_t)> &on_durable = {});

} // namespace fptree
