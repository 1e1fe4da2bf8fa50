#include "measure.h"

#include <x86intrin.h>

static char *new_entry(size_t length) {
    char *entry = allocate(length);
    fill_random(entry, length, &(uint64_t){1});
    return entry;
}

/* Creating a log pulls it into the cache, where the next lines of a log of real size are not. */
static void evict(const char *path) {
    FILE *maps = fopen("/proc/self/maps", "r");
    require(maps, "/proc/self/maps");
    char line[4352], writable[2], *start, *end;
    while (fgets(line, sizeof line, maps))
        if (strstr(line, basename(path)) &&
            sscanf(line, "%p-%p r%1[w]", (void **)&start, (void **)&end, writable) == 3)
            for (; start < end; start += PMR_LINE)
                _mm_clflush(start);
    _mm_mfence();
    fclose(maps);
}

/* Prints the nanoseconds that an append takes, back to back. */
void measure_append(const char *path, char **arguments) {
    size_t length = number(arguments[1]), count = number(arguments[2]);
    append_function *append = open_appender(arguments[0], path, length, count);
    char *entry = new_entry(length);
    evict(path);
    double start = busy_ns();
    for (size_t index = 0; index < count; index++)
        append(entry, length, index);
    printf("%.2f", (busy_ns() - start) / count);
    free(entry);
}

static int compare(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Prints how many appends were timed, their mean in nanoseconds, and the slowest hundred. */
void measure_latency(const char *path, char **arguments) {
    size_t length = number(arguments[1]), count = number(arguments[2]), done = 0;
    append_function *append = open_appender(arguments[0], path, length, count);
    char *entry = new_entry(length);
    double *latencies = allocate(count * sizeof *latencies);
    evict(path);
    double start = now_ns(), last = start, deadline = start + 1e9 * atof(arguments[3]);
    do {
        append(entry, length, done);
        /* sfence holds back later stores, but not the clock. */
        _mm_mfence();
        double time = now_ns();
        latencies[done++] = time - last;
        last = time;
    } while (done < count && last < deadline);
    qsort(latencies, done, sizeof *latencies, compare);
    printf("%zu %.2f", done, (last - start) / done);
    for (size_t index = done > 100 ? done - 100 : 0; index < done; index++)
        printf(" %.0f", latencies[index]);
    free(latencies);
    free(entry);
}
