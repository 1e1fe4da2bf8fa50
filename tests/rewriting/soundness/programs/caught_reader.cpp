// The line is loaded only where an exception lands.
#include <iostream>

extern "C" __attribute__((noinline)) long reader(volatile long *p) {
    __builtin_ia32_clflush((void *)p);
    __builtin_ia32_mfence();
    try {
        std::cout << "waiting";
    } catch (...) {
        return *p;
    }
    return 0;
}

extern "C" __attribute__((noinline)) long writer(volatile long *p) {
    *p = 1;
    try {
        std::cout << "persisting";
    } catch (...) {
        __builtin_ia32_clflush((void *)p);
        __builtin_ia32_mfence();
        return *p;
    }
    return 0;
}

int main(int, char **words) { return reader((long *)words[0]) + writer((long *)words[1]); }
