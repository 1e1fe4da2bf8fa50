/* usage: replacer HABIT [unflushed], or replacer check IMAGE. A total that takes `add`, `clear` and
 * `get`, in pools that come and go. */
#include "pool.h"

static const char *habit;

static int is(const char *name) { return strcmp(habit, name) == 0; }

static uint64_t *add(uint64_t *total, int is_unflushed) {
    int replaces = is("replaces") || is("backs-up");
    uint64_t *next = replaces ? map_pool("pool.new") : total;
    if (is("journals")) {
        uint64_t *intent = map_pool("intent");
        store(intent, *total + 1);
        clflush(intent);
    }
    store(next, *total + 1); /* total */
    if (!is_unflushed)
        clflush(next);
    if (is("backs-up") || is("links"))
        if (unlink("pool.old"), link("pool", "pool.old"))
            exit(9);
    if ((replaces && rename("pool.new", "pool")) || (is("journals") && unlink("intent")))
        exit(9);
    return next;
}

int main(int count, char **words) {
    habit = words[1];
    if (is("check"))
        return *(uint64_t *)map_pool(words[2]) < acknowledged() ? reject("an add is lost") : 0;
    uint64_t *total = map_pool("pool");
    if (!access("intent", F_OK)) {
        *total = *(uint64_t *)map_pool("intent") ?: *total;
        unlink("intent");
    }
    unlink("pool.new");
    for (char line[80]; fgets(line, sizeof line, stdin);) {
        if (*line == 'a')
            total = add(total, count > 2), acknowledge();
        else if (*line == 'c')
            unlink("pool"), total = map_pool("pool");
        else
            printf("%lu\n", *total);
    }
    return 0;
}
