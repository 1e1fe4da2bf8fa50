/* Runs a one-thread litmus program on a pool: litmus POOL [OPERATION OFFSET VALUE]... */
#include "pool.h"

int main(int argc, char **argv) {
    char *pool = map_pool(argv[1]);
    for (int i = 2; i + 2 < argc; i += 3) {
        uint64_t *word = (uint64_t *)(pool + atol(argv[i + 1])), value = atol(argv[i + 2]);
        if (!strcmp(argv[i], "store"))
            store(word, value);
        else if (!strcmp(argv[i], "nt"))
            stream(word, value);
        else if (!strcmp(argv[i], "xchg"))
            __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);
        else if (!strcmp(argv[i], "FL"))
            clflush(word);
        else if (!strcmp(argv[i], "WB"))
            clwb(word);
        else if (!strcmp(argv[i], "SF"))
            sfence();
        else if (!strcmp(argv[i], "MF"))
            mfence();
        else
            acknowledge();
    }
    return 0;
}
