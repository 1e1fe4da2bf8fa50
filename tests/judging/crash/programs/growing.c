/* Usage: growing POOL [BUG]. A list of pairs that moves to a larger area after 100 puts, which no
 * short script reaches. It takes `put KEY VALUE`, `get KEY`, `drop KEY` and `quit`. */
#include "pool.h"

enum { FIRST_AREA = 100, MOST_PAIRS = 400 };

struct pair {
    uint64_t key, value;
};

static struct {
    _Alignas(64) uint64_t count;
    _Alignas(64) uint64_t has_moved;
    _Alignas(64) struct pair first[FIRST_AREA];
    _Alignas(64) struct pair second[MOST_PAIRS];
} * pool;

static struct pair *pairs(void) { return pool->has_moved ? pool->second : pool->first; }

static void move(int is_wrong) {
    for (int i = 0; i < FIRST_AREA; i++) {
        pool->second[i] = pool->first[i]; /* copy */
        if (!is_wrong)
            clflush(&pool->second[i]);
    }
    store(&pool->has_moved, 1);
    clflush(&pool->has_moved);
}

static void put(uint64_t key, uint64_t value, int is_wrong) {
    if (pool->count == MOST_PAIRS)
        exit(3);
    if (pool->count == FIRST_AREA && !pool->has_moved)
        move(is_wrong);
    pairs()[pool->count] = (struct pair){key, value};
    clflush(&pairs()[pool->count]);
    store(&pool->count, pool->count + 1);
    clflush(&pool->count);
}

static struct pair *find(uint64_t key) {
    for (uint64_t i = pool->count; i--;)
        if (pairs()[i].key == key)
            return &pairs()[i];
    return NULL;
}

static void drop(struct pair *pair) {
    store(&pair->value, 0);
    clflush(&pair->value);
}

int main(int argc, char **argv) {
    pool = map_pool(argv[1]);
    unsigned long key, value;
    for (char line[80]; fgets(line, sizeof line, stdin) && *line != 'q'; fflush(stdout)) {
        if (sscanf(line, "put %lu %lu", &key, &value) == 2)
            put(key, value, argc > 2);
        else if (sscanf(line, "drop %lu", &key) == 1 && find(key))
            drop(find(key));
        else if (sscanf(line, "get %lu", &key) == 1)
            printf("%lu\n", find(key) ? find(key)->value : 0);
    }
    return 0;
}
