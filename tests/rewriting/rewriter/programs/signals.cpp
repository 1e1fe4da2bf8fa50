// A load beside a flush faults, as on a poisoned line, and the handler throws through its frame.
#include <csignal>
#include <cstdio>

struct Announce {
    ~Announce() { std::puts("unwound"); }
};

__attribute__((noinline)) static long flush_and_read(volatile char *first, volatile char *second) {
    asm volatile("clflush %0" : "+m"(*first));
    return *second;
}

int main(int argc, char **argv) {
    std::signal(SIGSEGV, [](int) { throw 7; });
    try {
        Announce announce;
        flush_and_read(argv[0], argv[argc]);
    } catch (int code) {
        std::printf("caught %d\n", code);
    }
}
