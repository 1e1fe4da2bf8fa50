// The program around FP-Tree's interleaved operations. docs/interleaving.md describes it.
#include <charconv>
#include <cstdio>
#include <ctime>
#include <err.h>
#include <fstream>
#include <map>
#include <random>
#include <string_view>
#include <vector>

#include "interleaved.hpp"

namespace {

enum { inconsistent = 1, bad_input = 2 };

constexpr char usage[] =
    "usage: fptree-interleaved run POOL KEYS COUNT GROUP  put pairs, printing each durable index\n"
    "       fptree-interleaved check IMAGE KEYS COUNT     judge a crash image of that run\n"
    "       fptree-interleaved time POOL SIZE COUNT GROUP...\n"
    "KEYS is random, ascending, descending or repeated. GROUP 0 is the plain operations.";

using values = std::vector<std::optional<uint64_t>>;

size_t number(std::string_view text) {
    uint32_t value;
    auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc() || end != text.end())
        errx(bad_input, "%s is not a whole number below 2^32", text.data());
    return value;
}

// Each pair's value is its index.
std::vector<kv_pair> make_pairs(std::string_view keys, size_t count) {
    std::mt19937_64 random;
    const std::map<std::string_view, std::function<uint64_t(size_t)>> patterns = {
        {"random", [&](size_t) { return random() | 1; }},
        {"ascending", [](size_t i) { return i + 1; }},
        {"descending", [](size_t i) { return UINT64_MAX - i; }},
        {"repeated", [&](size_t i) { return random() % (i / 2 + 1) + 1; }},
    };
    auto pattern = patterns.find(keys);
    if (pattern == patterns.end())
        errx(bad_input, "%s", usage);
    std::vector<kv_pair> pairs(count);
    for (size_t i = 0; i < count; i++)
        pairs[i] = {pattern->second(i), i};
    return pairs;
}

struct opened {
    struct pool pool;
    kv *tree = nullptr;

    opened(const char *path, size_t new_pool_bytes, int status_if_damaged) {
        const char *error = pool_open(path, new_pool_bytes, &pool);
        if (error)
            errx(bad_input, "%s: %s", path, error);
        if (!(tree = kv_open(pool, &error)))
            errx(status_if_damaged, "%s: %s", path, error);
    }

    ~opened() {
        kv_close(tree);
        pool_close(pool);
    }
};

void put_all(kv *tree, std::span<const kv_pair> pairs, size_t group,
             const std::function<void(size_t)> &on_durable = {}) {
    bool all_fit = !group || fptree::put_interleaved(*tree, pairs, group, on_durable);
    for (size_t i = 0; !group && all_fit && i < pairs.size(); i++)
        if ((all_fit = kv_put(tree, pairs[i].key, pairs[i].value)) && on_durable)
            on_durable(i);
    if (!all_fit)
        errx(bad_input, "the pool is full");
}

void get_all(kv *tree, std::span<const uint64_t> keys, values &found, size_t group) {
    if (group)
        return fptree::get_interleaved(*tree, keys, found, group);
    for (uint64_t i = 0, value; i < keys.size(); i++)
        found[i] = kv_get(tree, keys[i], &value) ? std::optional(value) : std::nullopt;
}

void run(const char *path, const std::vector<kv_pair> &pairs, size_t group) {
    opened index(path, kv_pool_bytes(pairs.size()), bad_input);
    put_all(index.tree, pairs, group, [](size_t i) {
        if (printf("%zu\n", i) < 0 || fflush(stdout) != 0)
            err(bad_input, "cannot acknowledge");
    });
}

// Outside a crash test, every pair counts as acknowledged.
std::vector<bool> read_acknowledged(size_t count) {
    const char *path = getenv("BENTO_OUTPUT");
    std::vector<bool> acknowledged(count, !path);
    std::ifstream output(path ? path : "/dev/null");
    if (!output)
        err(bad_input, "%s", path);
    for (size_t index; output >> index && index < count;)
        acknowledged[index] = true;
    return acknowledged;
}

// A key holds its last acknowledged value, or the one that follows it. Nothing else is there.
void check(const char *path, const std::vector<kv_pair> &pairs) {
    struct allowed {
        std::optional<uint64_t> last, next;
    };
    std::vector<bool> acknowledged = read_acknowledged(pairs.size());
    std::map<uint64_t, allowed> model;
    for (auto [key, value] : pairs) {
        allowed &entry = model[key];
        if (acknowledged[value] && entry.next)
            errx(inconsistent, "pair %zu overtook pair %zu, which has its key", value, *entry.next);
        if (!entry.next)
            (acknowledged[value] ? entry.last : entry.next) = value;
    }
    std::vector<uint64_t> keys;
    for (const auto &entry : model)
        keys.push_back(entry.first);

    opened index(path, 0, inconsistent);
    values found(keys.size()), plainly_found(keys.size());
    get_all(index.tree, keys, found, 16);
    get_all(index.tree, keys, plainly_found, 0);
    if (found != plainly_found)
        errx(inconsistent, "plain and interleaved lookups disagree");
    size_t present = 0;
    for (size_t i = 0; i < keys.size(); i++) {
        const allowed &entry = model[keys[i]];
        if (found[i] != entry.last && !(entry.next && found[i] == entry.next))
            errx(inconsistent, "key %zu lacks its value", keys[i]);
        present += found[i].has_value();
    }
    if (present != kv_recovered_pairs(index.tree))
        errx(inconsistent, "there are pairs that nobody put");
}

// By CPU time, which other processes disturb less. The work never sleeps.
template <class Work> double rate_of(size_t count, Work work) {
    std::clock_t start = std::clock();
    work();
    return double(count) * CLOCKS_PER_SEC / double(std::clock() - start);
}

// Loads `size` pairs. For each group size, prints the inserts and the lookups a second.
void time(const char *path, size_t size, size_t count, std::span<char *> groups) {
    std::vector<kv_pair> pairs = make_pairs("random", size + count * groups.size());
    opened index(path, kv_pool_bytes(pairs.size()), bad_input);
    pool_prefault(index.pool);
    put_all(index.tree, std::span(pairs).first(size), 32);
    std::mt19937_64 random(1);
    std::vector<uint64_t> keys(count);
    values found(count);
    for (const char *word : groups) {
        size_t group = number(word);
        auto fresh = std::span(pairs).subspan(size, count);
        double inserts = rate_of(count, [&] { put_all(index.tree, fresh, group); });
        size += count;
        for (uint64_t &key : keys)
            key = pairs[random() % size].key;
        double lookups = rate_of(count, [&] { get_all(index.tree, keys, found, group); });
        for (size_t i = 0; i < count; i++)
            if (!found[i] || *found[i] >= size || pairs[*found[i]].key != keys[i])
                errx(inconsistent, "key %zu lacks its value", keys[i]);
        printf("%f %f\n", inserts, lookups);
    }
}

} // namespace

int main(int argc, char **argv) {
    std::string_view command = argc > 1 ? argv[1] : "";
    if (command == "run" && argc == 6)
        run(argv[2], make_pairs(argv[3], number(argv[4])), number(argv[5]));
    else if (command == "check" && argc == 5)
        check(argv[2], make_pairs(argv[3], number(argv[4])));
    else if (command == "time" && argc >= 6)
        time(argv[2], number(argv[3]), number(argv[4]), {argv + 5, argv + argc});
    else
        errx(bad_input, "%s", usage);
}
