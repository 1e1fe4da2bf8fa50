// The promises of pmruntime/interleave.hpp. The argument is a path for a pool.
#include <cassert>
#include <memory>
#include <pmruntime/interleave.hpp>
#include <stdexcept>

using namespace pmruntime;

static size_t fences, active, most_active, started, finished;
static std::shared_ptr<int> alive = std::make_shared<int>();

static void count_fence() { fences++; }

static operation mixed(size_t index, size_t prefetches, size_t drains) {
    assert(index == started++);
    most_active = std::max(most_active, ++active);
    for (size_t i = 0; i < drains; i++) {
        for (size_t j = 0; j < prefetches; j++)
            co_await prefetch(&fences);
        size_t before = fences;
        co_await drain();
        assert(fences == before + 1);
    }
    active--, finished++;
}

template <class Start> static size_t fences_of(size_t count, size_t group, Start start) {
    fences = most_active = started = finished = 0;
    interleave(count, group, start, count_fence);
    assert(finished == count && most_active <= std::max<size_t>(group, 1));
    return fences;
}

static operation throwing(size_t index, std::shared_ptr<int>) {
    co_await drain();
    if (index == 5)
        throw std::runtime_error("five");
    co_await drain();
}

static operation set(pmr_pool *pool, size_t index) {
    auto *word = static_cast<uint64_t *>(pmr_pool_data(pool)) + index;
    *word = index;
    pmr_status status = co_await persist(pool, word, sizeof *word);
    assert(status == PMR_OK);
    co_await persist(word, sizeof *word);
}

int main(int, char **argv) {
    auto one_barrier = [](size_t i) { return mixed(i, i % 5, 1); };
    assert(fences_of(0, 8, one_barrier) == 0);
    assert(fences_of(64, 0, one_barrier) == 64);
    assert(fences_of(64, 8, one_barrier) == 8);
    assert(fences_of(64, SIZE_MAX, one_barrier) == 1);
    assert(fences_of(64, 16, [](size_t i) { return mixed(i, i % 3, 2); }) == 8);
    assert(fences_of(64, 8, [](size_t i) { return mixed(i, 0, 0); }) == 0);
    fences_of(1000, 7, [](size_t i) { return mixed(i, i % 4, i % 3); });

    try {
        interleave(20, 8, [](size_t i) { return throwing(i, alive); });
        assert(false);
    } catch (const std::runtime_error &) {
        assert(alive.use_count() == 1);
    }

    // Where msync makes a pool durable, there is no fence to share.
    pmr_pool *pool;
    assert(pmr_pool_create(argv[1], nullptr, 4096, 0, &pool) == PMR_OK);
    for (size_t expected : {1, 2}) {
        fences = 0;
        interleave(
            8, 8, [&](size_t i) { return set(pool, i); }, count_fence);
        assert(fences == expected && pmr_pool_close(pool) == PMR_OK);
        assert(pmr_pool_open(argv[1], nullptr, PMR_POOL_ASSUME_PM, &pool) == PMR_OK);
    }
    return pmr_pool_close(pool);
}
