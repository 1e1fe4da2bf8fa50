// Flushes beside a call that throws and beside its landing pads. Prints what the unwinder finds.
#include <cstdio>
#include <emmintrin.h>
#include <execinfo.h>
#include <stdexcept>

static char line[128];

struct FlushOnExit {
    ~FlushOnExit() {
        line[64]++;
        _mm_clflush(line + 64);
    }
};

__attribute__((noinline)) static void fail(int code) {
    void *frames[16];
    std::printf("%d frames ", backtrace(frames, 16));
    _mm_clflush(line);
    if (code % 2)
        throw std::runtime_error("odd");
}

__attribute__((noinline)) static void flush_then_fail(int code) {
    FlushOnExit guard;
    line[0]++;
    _mm_clflush(line);
    fail(code);
    _mm_clflush(line);
}

int main(int argc, char **) {
    for (int code = argc; code < argc + 4; code++) {
        try {
            *(volatile char *)line = code;
            _mm_clflush(line);
            flush_then_fail(code);
            _mm_clflush(line);
        } catch (const std::runtime_error &error) {
            _mm_clflush(line);
            std::printf("caught %s", error.what());
        }
        std::printf(" %d %d\n", line[0], line[64]);
    }
}
