/* Ordinary ways to persist. Each `cold_` case must get a prefetch of every line that it writes, and
 * no `plain_` case may get any. The input is a multiple of 64. */
#include <immintrin.h>
#include <libpmem.h>
#include <stdint.h>
#include <string.h>

#include "stepper.h"

#define APART __attribute__((noinline))

struct node {
    long key, value, slots[6];
};

struct table {
    struct node *nodes;
    long used;
};

static char source[2048];
static volatile int is_pmem = 1;

static inline void persist_line(void *address) {
    _mm_clwb(address);
    _mm_sfence();
}

APART void persist(const void *start, size_t bytes) {
    for (uintptr_t line = (uintptr_t)start & -64UL; line < (uintptr_t)start + bytes; line += 64)
        _mm_clwb((void *)line);
    _mm_sfence();
}

APART void persist_legacy(char *start, int bytes) {
    _mm_mfence();
    for (char *line = start - (uintptr_t)start % 64; line < start + bytes; line += 64)
        _mm_clflush(line);
    _mm_mfence();
}

APART void persist_anywhere(void *start, size_t bytes) {
    if (is_pmem)
        pmem_persist(start, bytes);
    else
        pmem_msync(start, bytes);
}

APART void persist_node(struct node *node) { persist_anywhere(node, sizeof *node); }

APART void fill_node(struct node *node, long key) {
    node->key = key;
    node->value = -key;
}

APART struct node *node_at(char *pm, unsigned long input) { return (struct node *)(pm + input); }

static struct table table;

APART struct table *open_table(char *pm) {
    table = (struct table){(struct node *)pm, 3};
    return &table;
}

CASE(cold_word) {
    ((long *)pm)[input] = 1;
    persist_line((long *)pm + input);
    return 0;
}

CASE(cold_int_index) {
    int index = input / 64;
    ((struct node *)pm)[index].value = index;
    persist_line(&((struct node *)pm)[index].value);
    return 0;
}

CASE(cold_odd_stride) {
    *(long *)(pm + input * 24) = 1;
    persist(pm + input * 24, 8);
    return 0;
}

CASE(cold_redo) {
    long *entry = (long *)pm + 8 * (input & 7);
    entry[0] = input, entry[1] = 1;
    persist_line(entry);
    *(long *)far = 1;
    persist_line(far);
    return 0;
}

CASE(cold_four_lines) {
    for (int i = 0; i < 4; i++)
        ((long *)pm)[8 * i] = input;
    for (int i = 0; i < 4; i++)
        _mm_clwb(pm + 64 * i);
    _mm_sfence();
    return 0;
}

CASE(cold_each_round) {
    for (unsigned long i = 0; i < input / 32; i++) {
        *(long *)(pm + 64 * (i * i % 7)) = i;
        persist_line(pm + 64 * (i * i % 7));
    }
    return 0;
}

CASE(cold_filled_by_a_loop) {
    long *words = (long *)pm + shared[0];
    for (int i = 0; i < 24; i++)
        words[i] = input + i;
    persist(words, 24 * sizeof(long));
    return 0;
}

CASE(cold_legacy_helper) {
    *(long *)far = input;
    persist_legacy(far, 8);
    return 0;
}

CASE(cold_reloaded_pointer) {
    struct table *open = open_table(pm);
    open->nodes[open->used].key = input;
    persist(&open->nodes[open->used], sizeof(struct node));
    return 0;
}

CASE(cold_accessor) {
    node_at(pm, input)->key = 1;
    pmem_persist(node_at(pm, input), 8);
    return 0;
}

CASE(cold_indexed_field) {
    struct node *node = (struct node *)far;
    node->slots[input % 6] = 1;
    persist_node(node);
    return 0;
}

CASE(cold_setter) {
    fill_node((struct node *)far, input);
    persist_node((struct node *)far);
    return 0;
}

CASE(cold_either_branch) {
    if (input > 100)
        *(long *)(pm + input) = 1;
    else
        *(int *)(pm + input) = shared[0];
    pmem_flush(pm + input, 8);
    pmem_drain();
    return 0;
}

CASE(cold_exchange) {
    __atomic_store_n((long *)far, input, __ATOMIC_SEQ_CST);
    persist_line(far);
    return 0;
}

CASE(cold_fixed_copy) {
    memcpy(pm, shared, 192);
    persist(pm, 192);
    return 0;
}

CASE(cold_fixed_clear) {
    memset(pm + 8, 0, 400);
    pmem_persist(pm + 8, 400);
    return 0;
}

CASE(cold_copy) {
    memcpy(pm + 32, source, input);
    persist(pm + 32, input);
    return 0;
}

CASE(cold_copy_flushed_in_place) {
    memcpy(pm, source, input);
    for (unsigned long at = 0; at < input; at += 64)
        _mm_clwb(pm + at);
    _mm_sfence();
    return 0;
}

CASE(cold_libpmem_copy) { return !pmem_memcpy_persist(pm, source, input); }

CASE(cold_libpmem_set) {
    pmem_memset(pm, 1, 100, PMEM_F_MEM_NODRAIN);
    pmem_drain();
    return 0;
}

CASE(plain_loaded_first) {
    *(long *)pm += input;
    persist_line(pm);
    return 0;
}

CASE(plain_neighbour_loaded) {
    struct node *node = (struct node *)pm;
    node->value = node->key + 1;
    pmem_persist(&node->value, 8);
    return 0;
}

CASE(plain_never_flushed) {
    *(long *)far = input;
    pmem_persist(pm, 8);
    return 0;
}

CASE(plain_next_line_flushed) {
    *(long *)pm = input;
    persist_line(pm + 64);
    return 0;
}

CASE(plain_non_temporal) {
    _mm_stream_si64((long long *)pm, input);
    persist_line(pm);
    return 0;
}

CASE(plain_path_without_the_store) {
    if (input == 1) {
        *(long *)pm = 1;
        persist_line(pm);
    }
    return 0;
}

CASE(plain_long_copy) {
    memcpy(pm, source, 1024 + input);
    persist(pm, 1024 + input);
    return 0;
}

CASE(plain_long_libpmem_copy) { return !pmem_memcpy_persist(pm, source, 192 + input); }

CASE(plain_long_fixed_libpmem_copy) { return !pmem_memcpy_persist(pm, source, 256); }

CASE(plain_streamed_by_libpmem) { return !pmem_memcpy(pm, source, 64, PMEM_F_MEM_NONTEMPORAL); }

CASE(plain_unfenced) {
    *(long *)(pm + input) = 1;
    _mm_clflush(pm + input);
    return 0;
}
