// A destructor that persists is inlined into a landing pad, which has only short instructions. gcc
// moves it to a cold part. With a section for each block, clang puts the pad at offset 1 of a part,
// and names it in another part's exception table.
#include <immintrin.h>
#include <stdio.h>

long persistent_undo;

struct Transaction {
    long *undo, value;
    ~Transaction() { *undo = value, _mm_clflush(undo), _mm_sfence(); }
};

__attribute__((noinline)) void work(int fails) {
    if (fails)
        throw 1;
}

__attribute__((noinline)) void update(long *undo, int fails, long value) {
    Transaction transaction{undo, VALUE};
    work(fails);
    (void)value;
}

int main(int argc, char **) {
    try {
        update(&persistent_undo, argc, argc);
    } catch (int) {
        puts(persistent_undo == 1 ? "ok" : "wrong");
    }
}
