// Runs a group of operations on one thread, so that they prefetch around each other's cache misses
// and share their fences (van Renen et al., "Building blocks for persistent memory"). Needs C++20.
//
//     pmruntime::operation set(slot *slot, uint64_t value) {
//         co_await pmruntime::prefetch(slot);
//         slot->value = value;
//         co_await pmruntime::persist(&slot->value, sizeof value);
//         slot->valid = true;
//         co_await pmruntime::persist(&slot->valid, 1);
//     }
//     pmruntime::interleave(count, 16, [&](size_t i) { return set(&slots[i], values[i]); });
//
// Operations switch only at a co_await. Each thread may run groups of its own.
#ifndef PMRUNTIME_INTERLEAVE_HPP
#define PMRUNTIME_INTERLEAVE_HPP

#include <algorithm>
#include <coroutine>
#include <cpuid.h>
#include <cstddef>
#include <cstdint>
#include <new>
#include <pmruntime/pool.h>
#include <utility>
#include <vector>

namespace pmruntime {
namespace detail {

// The operations of a group mostly have frames of one size, so finished ones' frames are kept for
// the next. Going through malloc would cost a good part of the miss that is being hidden.
class spare_frames {
  public:
    spare_frames() = default;
    spare_frames(const spare_frames &) = delete;
    ~spare_frames() { restart(0); }

    void *take(std::size_t size) {
        if (size != size_)
            restart(size);
        return count_ ? frames_[--count_] : ::operator new(size);
    }

    void keep(void *frame, std::size_t size) noexcept {
        if (size == size_ && count_ < std::size(frames_))
            frames_[count_++] = frame;
        else
            ::operator delete(frame);
    }

  private:
    void restart(std::size_t size) noexcept {
        while (count_)
            ::operator delete(frames_[--count_]);
        size_ = size;
    }

    void *frames_[128] = {};
    std::size_t count_ = 0, size_ = 0;
};

inline thread_local spare_frames spare;

class group;

} // namespace detail

// The return type of a coroutine that interleave() can run. It does not start before then.
class [[nodiscard]] operation {
  public:
    struct promise_type {
        bool awaits_fence = false;
        std::uintptr_t wanted_from = 0, wanted_to = 0;

        // As an aggregate, it would be initialised from the coroutine's arguments.
        promise_type() {}

        operation get_return_object() { return operation(handle::from_promise(*this)); }
        std::suspend_always initial_suspend() noexcept { return {}; }
        std::suspend_always final_suspend() noexcept { return {}; }
        void return_void() noexcept {}
        void unhandled_exception() { throw; }

        static void *operator new(std::size_t size) { return detail::spare.take(size); }
        static void operator delete(void *frame, std::size_t size) noexcept {
            detail::spare.keep(frame, size);
        }
    };
    using handle = std::coroutine_handle<promise_type>;

    operation(operation &&other) noexcept : handle_(std::exchange(other.handle_, {})) {}
    operation &operator=(operation &&other) noexcept {
        std::swap(handle_, other.handle_);
        return *this;
    }
    ~operation() { reset(); }

  private:
    friend class detail::group;
    explicit operation(handle coroutine) : handle_(coroutine) {}

    void reset() noexcept {
        if (handle_)
            std::exchange(handle_, {}).destroy();
    }

    handle handle_;
};

// Starts loading the address's line, with no pause: for one of several scattered lines.
inline void prefetch_now(const void *address) {
    // A compiler may take a loop of __builtin_prefetch for one that does nothing.
    __asm__ volatile("prefetcht0 (%0)" : : "r"(address));
}

// Lets the others run, and has the range loaded before the operation resumes.
struct [[nodiscard]] prefetch : std::suspend_always {
    explicit prefetch(const void *address, std::size_t length = 1)
        : from_(reinterpret_cast<std::uintptr_t>(address)), length_(length) {}

    void await_suspend(operation::handle coroutine) const noexcept {
        coroutine.promise().wanted_from = from_ - from_ % PMR_LINE;
        coroutine.promise().wanted_to = from_ + length_;
    }

  private:
    std::uintptr_t from_;
    std::size_t length_;
};

// Resumes after the group's next fence, when the operation's earlier flushes and copies are
// durable. That fence comes once every operation awaits it, so this is also the way to wait for
// another operation: a loop around prefetch() would hold the fence up for ever.
struct [[nodiscard]] drain : std::suspend_always {
    void await_suspend(operation::handle coroutine) const noexcept {
        coroutine.promise().awaits_fence = true;
    }
};

// pmr_flush(), then drain: for persistent memory.
inline drain persist(const void *address, std::size_t length) {
    pmr_flush(address, length);
    return {};
}

// For any kind of pool. Awaiting it gives a pmr_status, as pmr_pool_persist() does.
inline auto persist(pmr_pool *pool, const void *address, std::size_t length) {
    struct [[nodiscard]] awaiter : drain {
        bool is_done;
        pmr_status status;
        bool await_ready() const noexcept { return is_done; }
        pmr_status await_resume() const noexcept { return status; }
    };
    if (pool && pmr_pool_is_pm(pool))
        return awaiter{persist(address, length), false, PMR_OK};
    return awaiter{{}, true, pmr_pool_persist(pool, address, length)};
}

namespace detail {

class group {
  public:
    template <class Start, class Fence>
    static void run(std::size_t count, std::size_t size, Start &start, Fence &fence) {
        static const std::size_t lookahead = choose_lookahead();
        std::vector<operation> running, waiting;
        for (std::size_t started = 0;;) {
            while (started < count && running.size() + waiting.size() < size) {
                running.push_back(start(started++));
                if (!step(running.back(), waiting))
                    running.pop_back();
            }
            if (running.empty()) {
                if (waiting.empty())
                    return;
                fence();
                running.swap(waiting);
            }
            warm_up_pages(running);
            std::size_t kept = 0;
            for (std::size_t i = 0; i < running.size() + lookahead; i++) {
                if (i < running.size())
                    load_range(running[i]);
                if (i >= lookahead && step(running[i - lookahead], waiting))
                    std::swap(running[kept++].handle_, running[i - lookahead].handle_);
            }
            running.erase(running.begin() + kept, running.end());
        }
    }

  private:
    // A processor may drop prefetches when too many are under way, so each range is loaded only
    // this many operations before its turn. Zen 5 keeps more under way than Zen 3 does.
    static std::size_t choose_lookahead() {
        constexpr unsigned zen5_family = 26;
        unsigned signature, ebx, ecx, edx;
        __cpuid(1, signature, ebx, ecx, edx);
        return (signature >> 8 & 0xf) + (signature >> 20 & 0xff) >= zen5_family ? 12 : 5;
    }

    // A prefetch that misses the TLB holds up what follows it. Back to back, the walks overlap.
    static void warm_up_pages(const std::vector<operation> &running) {
        for (const operation &each : running)
            if (const auto &wish = each.handle_.promise(); wish.wanted_to)
                prefetch_now(reinterpret_cast<void *>(wish.wanted_from));
    }

    static void load_range(operation &each) {
        auto &wish = each.handle_.promise();
        std::uintptr_t end = std::exchange(wish.wanted_to, 0);
        for (auto line = wish.wanted_from; line < end; line += PMR_LINE)
            prefetch_now(reinterpret_cast<void *>(line));
    }

    // Runs an operation to its next co_await. Returns whether it can go on without a fence.
    static bool step(operation &each, std::vector<operation> &waiting) {
        each.handle_.resume();
        if (each.handle_.done())
            each.reset();
        else if (std::exchange(each.handle_.promise().awaits_fence, false))
            waiting.push_back(std::move(each));
        return bool(each.handle_);
    }
};

} // namespace detail

// Runs the operations start(0) to start(count - 1), at most `group_size` at a time. They begin in
// that order and end in any. An exception from one abandons those in progress, and passes on.
// `fence` replaces pmr_drain(), for a program that issues its own flushes.
template <class Start, class Fence = void (*)()>
void interleave(std::size_t count, std::size_t group_size, Start start, Fence fence = pmr_drain) {
    detail::group::run(count, std::max<std::size_t>(group_size, 1), start, fence);
}

} // namespace pmruntime

#endif
