/* habits POOL HABIT COUNT: persists COUNT times in one good or bad way. */
#include "pm.h"

OUT_OF_LINE void write_back(word *p) { clflush(p); }

OUT_OF_LINE void tidy(word *line, uint64_t value) {
    line[0] = value;
    clwb(line);
    sfence();
}

OUT_OF_LINE void entry_and_token(word *line, uint64_t value) {
    line[0] = line[1] = line[2] = value;
    write_back(&line[0]); /* the needed flush */
    write_back(&line[1]); /* </pre><script>document.title = "owned"</script> */
    write_back(&line[2]);
    mfence();
}

OUT_OF_LINE void two_stores_two_flushes(word *line, uint64_t value) {
    line = (word *)((uintptr_t)line & ~(uintptr_t)63);
    line[0] = line[1] = value;
    clflush(&line[0]);
    clflush(&line[1]);
    mfence();
}

OUT_OF_LINE void store_flush_store_flush(word *line, uint64_t value) {
    line[0] = value;
    clflush(line);
    line[0] = value;
    clflush(line);
    mfence();
}

OUT_OF_LINE void streaming(word *line, uint64_t value) {
    stream(line, value);
    sfence();
}

OUT_OF_LINE void fenced_twice(word *line, uint64_t value) {
    line[0] = value;
    clwb(line);
    sfence();
    sfence();
}

OUT_OF_LINE void pointer_not_data(word *line, uint64_t value) {
    *line = value;
    clflush(&line);
    mfence();
}

OUT_OF_LINE void forgotten_root(word *line, uint64_t value) {
    tidy(line, value);
    *(line - value * LINE_WORDS) = value; /* the root */
}

static const struct {
    const char *name;
    void (*run)(word *, uint64_t);
} habits[] = {
#define HABIT(name)                                                                                \
    { #name, name }
    HABIT(tidy),
    HABIT(entry_and_token),
    HABIT(two_stores_two_flushes),
    HABIT(streaming),
    HABIT(fenced_twice),
    HABIT(pointer_not_data),
    HABIT(store_flush_store_flush),
    HABIT(forgotten_root),
};

int main(int argc, char **argv) {
    for (size_t habit = 0; argc == 4 && habit < sizeof habits / sizeof *habits; habit++) {
        if (strcmp(argv[2], habits[habit].name) == 0) {
            word *pool = map_pool(argv[1], O_TRUNC);
            for (int value = 1; value <= atoi(argv[3]); value++) {
                habits[habit].run(pool + value * LINE_WORDS, value);
            }
            puts("done");
            return getenv("FAIL") != NULL;
        }
    }
    return 2;
}
