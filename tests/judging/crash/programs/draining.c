/* Takes `add` and `get`. Its `drain` is no flush helper, despite the name. */
#include "pool.h"

static uint64_t *pool;

__attribute__((noinline)) void drain(uint64_t value) {
    store(&pool[8], value); /* unflushed */
    store(&pool[16], value);
    clflush(&pool[16]);
    store(&pool[0], 1);
    clflush(&pool[0]);
}

int main(void) {
    pool = map_pool("pool");
    for (char line[80]; fgets(line, sizeof line, stdin);)
        if (*line == 'a')
            drain(7);
        else
            printf("%lu\n", pool[0] ? pool[8] + pool[16] : 0);
    return 0;
}
