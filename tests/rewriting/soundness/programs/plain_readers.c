/* Each function has a flush of its own. It stays unless the function's name has `writes`. */
#define _GNU_SOURCE
#include <errno.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OPAQUE __attribute__((noinline))
#define FLUSH(p) __builtin_ia32_clflush((const void *)(p))
#define MFENCE __builtin_ia32_mfence()
#define LINE(p) (FLUSH(p), MFENCE)
#define RANGE_HELPER(name)                                                                         \
    OPAQUE void name(const volatile void *p, size_t size) {                                        \
        for (uintptr_t at = (uintptr_t)p & -64; at < (uintptr_t)p + size; at += 64)                \
            FLUSH(at);                                                                             \
        MFENCE;                                                                                    \
    }

const char purpose[] = "persistent";
volatile long state;
_Alignas(64) volatile char table[256];

struct channel {
    sem_t ready;
    _Alignas(64) volatile long flag;
    _Alignas(64) char text[128];
};

/* Both are too long to be summarised. */
#define REPORT(n) state == n ? printf("%d of %ld\n", n, state) : 0
#define REPORTS(n) REPORT(n), REPORT(n + 1), REPORT(n + 2), REPORT(n + 3), REPORT(n + 4)
#define LONG REPORTS(0), REPORTS(5), REPORTS(10), REPORTS(15), REPORTS(20), REPORTS(25), REPORTS(30)
OPAQUE void takes_nothing(void) { LONG; }
OPAQUE void fills(volatile long *p) { LONG, *p = 1; }

void polls_behind_a_locked_no_op(volatile long *p) {
    while (!*p)
        FLUSH(p), __sync_synchronize();
}

void polls_behind_cpuid(volatile long *p) {
    for (unsigned leaf = 0; !*p; leaf = 0) {
        FLUSH(p);
        __asm__ volatile("cpuid" : "+a"(leaf) : : "rbx", "rcx", "rdx", "memory");
    }
}

RANGE_HELPER(polled_in_turn)
void poll_in_turn(volatile int *flags, int count) {
    for (int i = 0; i < count; i++)
        while (flags[16 * i])
            polled_in_turn(&flags[16 * i], 4);
}

long reads_after_getpid(volatile long *p) { return state = getpid(), LINE(p), *p; }
long reads_after_errno(volatile long *p) { return errno = 0, LINE(p), *p; }
long reads_past_rand(volatile long *p) { return LINE(p), state = rand(), *p; }
long reads_after_a_long_call(volatile long *p) { return takes_nothing(), LINE(p), *p; }
long writes_in_a_long_call(volatile long *p) { return fills(p), LINE(p), *p; }

long reads_after_a_semaphore(struct channel *channel) {
    return sem_wait(&channel->ready), LINE(&channel->flag), channel->flag;
}

long reads_a_variable(FILE *log) { return fflush(log), LINE(table), table[0]; }
long writes_a_variable(int i) { return fills((long *)table + i), LINE(table), table[0]; }
void reads_a_function_pointer(void (**p)(void)) { LINE(p), (*p)(), state++; }
void reads_by_appending(char *p, char *to) { LINE(p), strcat(to, p); }
void *reads_by_searching(char *p, size_t size) { return LINE(p), memmem(p, size, "ab", 2); }

RANGE_HELPER(read_last)
char last(char *p, size_t size) { return read_last(p, size), p[size - 1]; }

RANGE_HELPER(writes_last)
char terminate(char *p, size_t size) { return p[size - 1] = 0, writes_last(p, size), *p; }

RANGE_HELPER(read_backwards)
long backwards(char *p, size_t size) {
    long hash = 0;
    for (read_backwards(p, size); size--;)
        hash = hash * 33 + p[size];
    return hash;
}

RANGE_HELPER(read_beyond_its_flag)
char beyond_its_flag(struct channel *channel) {
    return channel->flag ? read_beyond_its_flag(&channel->flag, 192), channel->text[70] : 0;
}

long reads_a_list(long **list, int count) {
    long sum = 0;
    for (int i = 0; i < count; i++)
        FLUSH(list[i]);
    MFENCE;
    for (int i = 0; i < count; i++)
        sum += *list[i];
    return sum;
}

long reads_a_list_beside_stores(volatile long **list, int count) {
    long sum = 0;
    for (int i = 0; i < count; i++) {
        volatile long *p = list[i];
        p[16] = 1, LINE(p), sum += *p;
    }
    return sum;
}

long writes_a_list(volatile long **list, int count) {
    long sum = 0;
    for (int i = 0; i < count; i++) {
        volatile long *p = list[i];
        *p = 1, LINE(p), sum += *p;
    }
    return sum;
}

long reads_after_malloc(char *p, size_t at) {
    return state = (long)malloc(at), LINE(p + at), p[at];
}

RANGE_HELPER(read_by_rows)
double by_rows(double *matrix, int size) {
    double sum = 0;
    for (int row = 0; row < size; row++) {
        read_by_rows(matrix + row * size, 8 * size);
        for (int column = 0; column < size; column++)
            sum += matrix[row * size + column];
    }
    return sum;
}

struct device {
    const struct operations {
        const char *name;
        void (*refresh)(struct device *);
    } * operations;
    volatile long *memory;
};

static void read_behind_an_operation(struct device *device) { LINE(device->memory); }
const struct operations *operations(void) {
    static const struct operations table = {"shared", read_behind_an_operation};
    return &table;
}

long get(struct device *device) { return device->operations->refresh(device), *device->memory; }

long reads_its_stack(void) {
    volatile long word = 1;
    for (int i = 0; i < state; i++)
        LINE(&word), state = word;
    return 0;
}

long writes_its_stack(void) {
    volatile long word = 1;
    return LINE(&word), word;
}

/* As FliT does, for another thread's store. */
long writes_back_what_it_loaded(volatile long *p) { return state = p[0], LINE(p), p[1]; }

long writes_back_each_level(volatile long *node) {
    for (long level = 63; level >= 0; level--)
        if (node[2 + 2 * level])
            FLUSH(&node[2 + 2 * level]);
    return node[0] + node[2];
}

OPAQUE long sums(volatile long *p) { return LONG, LONG, *p; }
OPAQUE long sums_further_down(volatile long *p) { return LONG, LONG, sums(p) + 1; }
OPAQUE long sums_a_device(struct device *device) { return LONG, LONG, *device->memory; }
OPAQUE long sums_the_table(void) { return LONG, LONG, table[128]; }
OPAQUE long clears_and_sums(volatile long *p) { return *p = 0, LONG, LONG, *p; }
OPAQUE long takes(volatile long *p) { return state = *p, *p = 0; }
long reads_in_a_long_call(volatile long *p) { return LINE(p), sums(p) + 1; }
long reads_in_two_long_calls(volatile long *p) { return LINE(p), sums_further_down(p); }
long reads_a_field_in_a_long_call(struct device *d) { return LINE(d->memory), sums_a_device(d); }
long reads_a_variable_in_a_long_call(void) { return LINE(table + 128), sums_the_table(); }
long reads_in_a_call_that_then_stores(volatile long *p) { return LINE(p), takes(p) + 1; }
long writes_before_a_long_call(volatile long *p) { return *p = 1, LINE(p), sums(p); }
long writes_again_in_a_long_call(volatile long *p) { return LINE(p), clears_and_sums(p); }

long reads_every_flag(volatile long *flags, int me, int count) {
    long sum = 0;
    flags[me] = 1;
    for (int i = 0; i < count; i++)
        LINE(flags + i), sum += flags[i];
    return sum;
}

long reads_the_first_flag(volatile long *flags, int me) {
    return flags[8L * me] = 1, LINE(flags), flags[0];
}

long writes_a_slot(volatile long *node, int i) { return node[i] = 1, LINE(node), node[0]; }

struct queue {
    const struct queue_operations {
        long version, flags;
        void (*refresh)(struct queue *);
    } * operations;
    volatile long *head;
};

static void read_behind_an_unnamed_table(struct queue *queue) { LINE(queue->head); }
const struct queue_operations queue_operations = {1, 0, read_behind_an_unnamed_table};
long peek(struct queue *queue) { return queue->operations->refresh(queue), *queue->head; }

RANGE_HELPER(flush_for_one_who_may_not_fill)
int attach(char *p, size_t size, int is_creator) {
    if (is_creator)
        memset(p, 0, size);
    return flush_for_one_who_may_not_fill(p, size), p[0];
}

OPAQUE int try_to_receive(volatile long *ready) {
    if (*ready)
        return *ready = 0, 1;
    return LINE(ready), 0;
}
void receive(volatile long *ready) {
    while (!try_to_receive(ready))
        ;
}

_Alignas(64) volatile long remote[8], calls[8];
OPAQUE void drop_a_global(void) { LINE(remote); }
OPAQUE void refresh_the_global(void) { drop_a_global(), calls[0]++; }
OPAQUE void acquire_the_global(void) { refresh_the_global(), calls[1]++; }
long load_the_global(void) { return acquire_the_global(), remote[0]; }

int main(void) {}
