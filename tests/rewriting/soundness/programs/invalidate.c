/* A reader of memory that is not coherent drops stale lines. clwb may keep them, so no flush in a
 * drop_ function may be converted. */
#include <stddef.h>

#define OPAQUE __attribute__((noinline))
#define DROP(name, instruction)                                                                    \
    OPAQUE void drop_##name(char *line) {                                                          \
        __asm__ volatile(instruction " %0 # " #name : "+m"(*line));                                \
    }

typedef void line_function(char *line);

// clang-format off
static DROP(old, "clflush")
static DROP(new, "clflushopt")
static DROP(in_table, "clflush")
static DROP(also_in_table, "clflushopt")
static DROP(passed, "clflush")
static DROP(far_below, "clflush")
DROP(exported, "clflush")

static line_function *chosen;
// clang-format on

void choose(int is_new) { chosen = is_new ? drop_new : drop_old; }

void invalidate_range(char *start, size_t size) {
    for (size_t at = 0; at < size; at += 64)
        chosen(start + at);
    __builtin_ia32_mfence();
}

void invalidate_by_table(char *line, int kind) {
    static line_function *const table[] = {drop_in_table, drop_also_in_table};
    table[kind](line);
}

OPAQUE void each_line(char *start, size_t size, line_function *function) {
    for (size_t at = 0; at < size; at += 64)
        function(start + at);
}

void cache_invalidate(char *start, size_t size) { each_line(start, size, drop_passed); }

static OPAQUE void lower(char *line) { drop_far_below(line + 64); }
static OPAQUE void upper(char *line) { lower(line + 64); }
void InvalidateBuffer(char *line) { upper(line); }

void invalidate_through_the_plt(char *line) { drop_exported(line); }

/* Nothing above reaches this, and nothing takes its address. */
static OPAQUE void persist(char *line) {
    __builtin_ia32_clflush(line);
    __builtin_ia32_mfence();
}

void put(char *line) {
    *line = 1;
    persist(line);
}
