/* What a C library would give: memory, a lock, a table, text, and careful access to the program. */
#include "probe.h"

enum { HEAP_STEP = 1 << 20, LARGEST_DUMPED = 1 << 22, SPINS_BEFORE_YIELD = 100 };

void *memcpy(void *restrict to, const void *restrict from, size_t size) {
    void *next = to;
    __asm__ volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(size) : : "memory");
    return to;
}

void *memmove(void *to, const void *from, size_t size) {
    if ((uint64_t)to - (uint64_t)from >= size)
        return memcpy(to, from, size);
    for (uint64_t word; size >= sizeof word;) {
        size -= sizeof word;
        __builtin_memcpy(&word, (const char *)from + size, sizeof word);
        __asm__ volatile("" : "+r"(word)); /* or the loop would be compiled to a memmove */
        __builtin_memcpy((char *)to + size, &word, sizeof word);
    }
    while (size--)
        ((volatile char *)to)[size] = ((const char *)from)[size];
    return to;
}

void *memset(void *to, int byte, size_t size) {
    void *next = to;
    __asm__ volatile("rep stosb" : "+D"(next), "+c"(size) : "a"(byte) : "memory");
    return to;
}

int memcmp(const void *one, const void *other, size_t size) {
    for (const volatile uint8_t *a = one, *b = other; size--; a++, b++)
        if (*a != *b)
            return *a - *b;
    return 0;
}

size_t strlen(const char *text) {
    size_t length = 0;
    while (((const volatile char *)text)[length])
        length++;
    return length;
}

static bool is_locked;

void lock_probe(void) {
    for (unsigned spins = 1; __atomic_exchange_n(&is_locked, true, __ATOMIC_ACQUIRE);)
        while (__atomic_load_n(&is_locked, __ATOMIC_RELAXED))
            back_off(spins++);
}

void unlock_probe(void) { __atomic_store_n(&is_locked, false, __ATOMIC_RELEASE); }

/* It ends in sleep, since the holder may be waiting for bento, or have a lower priority. */
void back_off(unsigned attempts) {
    if (attempts < SPINS_BEFORE_YIELD)
        __builtin_ia32_pause();
    else if (attempts < SPINS_BEFORE_YIELD + 10)
        KERNEL(SYS_sched_yield);
    else
        KERNEL(SYS_nanosleep, ((long[]){0, attempts < 1000 ? attempts * 1000 : 1000000}));
}

void *reserve(size_t size, int protection, int flags) {
    flags |= MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    long start = KERNEL(SYS_mmap, 0, size, protection, flags, -1);
    if (is_error(start))
        refuse(start == -ENOMEM ? NO_ADDRESS_SPACE
                                : "the probe may not map the code that it writes");
    if (size > LARGEST_DUMPED)
        KERNEL(SYS_madvise, start, size, MADV_DONTDUMP);
    return (void *)start;
}

void *allocate(size_t size) {
    static char *next, *end;
    size = (size + 7) & -8;
    if (size > (size_t)(end - next)) {
        next = reserve(size + HEAP_STEP, PROT_READ | PROT_WRITE, 0);
        end = next + size + HEAP_STEP;
    }
    return (next += size) - size;
}

/* Keys are never zero. */
static struct slot *slot_for(const struct table *table, uint64_t key) {
    for (size_t index = fold(key, GOLDEN_RATIO);; index++) {
        struct slot *slot = &table->slots[index & (table->capacity - 1)];
        if (!slot->key || slot->key == key)
            return slot;
    }
}

void table_clear(struct table *table) {
    if (table->capacity)
        KERNEL(SYS_munmap, table->slots, table->capacity * sizeof *table->slots);
    *table = (struct table){0};
}

static void grow(struct table *table) {
    struct table old = *table;
    table->capacity = old.capacity ? old.capacity * 4 : 1024;
    table->slots = reserve(table->capacity * sizeof *table->slots, PROT_READ | PROT_WRITE, 0);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].key)
            *slot_for(table, old.slots[i].key) = old.slots[i];
    table_clear(&old);
}

void *table_get(const struct table *table, uint64_t key) {
    return table->capacity ? slot_for(table, key)->value : NULL;
}

void **table_place(struct table *table, uint64_t key) {
    if (table->count * 2 >= table->capacity)
        grow(table);
    struct slot *slot = slot_for(table, key);
    table->count += !slot->key;
    slot->key = key;
    return &slot->value;
}

/* rt_sigprocmask reads its argument before it rejects the unknown operation. */
bool is_readable(uint64_t address) {
    return address >= PAGE_BYTES &&
           KERNEL(SYS_rt_sigprocmask, -1, address & -8, 0, sizeof(uint64_t)) != -EFAULT;
}

bool copy_in(void *to, uint64_t from, size_t size) {
    for (uint64_t page = from & -PAGE_BYTES; page < from + size; page += PAGE_BYTES)
        if (!is_readable(page))
            return false;
    return from + size >= from && memcpy(to, (const void *)from, size);
}

/* For at least four bytes. getcpu tries each page, by writing four of them. */
bool copy_out(uint64_t to, const void *from, size_t size) {
    uint64_t last = to + size - sizeof(uint32_t);
    if (to < PAGE_BYTES || last < to)
        return false;
    for (uint64_t at = to; at < last + PAGE_BYTES; at += PAGE_BYTES)
        if (KERNEL(SYS_getcpu, at < last ? at : last) == -EFAULT)
            return false;
    return memcpy((void *)to, from, size);
}
