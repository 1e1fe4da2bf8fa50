/* A library that flushes before it is fully loaded; with -DLOADER, the program that opens it. */
#ifdef LOADER
#include <dlfcn.h>

int main(int argc, char **argv) {
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : 0;
    return library ? ((int (*)(void))dlsym(library, "answer"))() : 1;
}
#else
#include <emmintrin.h>

static volatile int resolved, constructed;

static int sum(void) { return resolved + constructed; }

static int (*resolve(void))(void) {
    resolved = 40;
    _mm_clflush((const void *)&resolved);
    return sum;
}

static int chosen(void) __attribute__((ifunc("resolve")));

__attribute__((constructor)) static void construct(void) {
    constructed = 2;
    _mm_clflush((const void *)&constructed);
}

int answer(void) { return chosen(); }
#endif
