// Each helper has one user. Its flush stays unless its name has `writes`.
#include <algorithm>
#include <chrono>
#include <memory>
#include <string>

#define HELPER(name)                                                                               \
    extern "C" __attribute__((noinline)) void name(const volatile void *p) {                       \
        __builtin_ia32_clflush(const_cast<void *>(p));                                             \
        __builtin_ia32_mfence();                                                                   \
    }

extern const char purpose[] = "persistent";

HELPER(read_after_the_clock)
long after_the_clock(volatile long *p) {
    auto start = std::chrono::steady_clock::now();
    read_after_the_clock(p);
    return *p + start.time_since_epoch().count();
}

HELPER(read_into_a_string)
void into_a_string(char *p, std::string &text) { read_into_a_string(p), text.assign(p, 40); }

HELPER(read_by_copying)
void by_copying(long *p, long *to, int count) { read_by_copying(p), std::copy(p, p + count, to); }

HELPER(read_by_finding)
long *by_finding(long *p, int count) { return read_by_finding(p), std::find(p, p + count, 3); }

HELPER(read_through_an_owner)
long through_an_owner(std::unique_ptr<long> &p) { return read_through_an_owner(p.get()), *p; }

HELPER(writes_through_an_owner)
long set(std::unique_ptr<long> &p) { return *p = 1, writes_through_an_owner(p.get()), *p; }

HELPER(read_behind_a_method)
HELPER(writes_behind_a_method)
struct Memory {
    virtual void publish(volatile long *p);
    virtual void refresh(volatile long *p);
};
void Memory::publish(volatile long *p) { writes_behind_a_method(p); }
void Memory::refresh(volatile long *p) { read_behind_a_method(p); }
long get(Memory &memory, volatile long *p) { return memory.refresh(p), *p; }
long put(Memory &memory, volatile long *p) { return *p = 1, memory.publish(p), *p; }

int main() {}
