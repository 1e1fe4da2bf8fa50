/* Finding, linking and dropping translations. */
#include "cache.h"

enum {
    AREA_BYTES = 256 << 20,
    LARGEST_TRANSLATION = 1 << 16,
    MAX_MARKS = 1 << 24,
    MAX_EXITS = 1 << 23,
    LOOKUP_SLOTS = 1 << 16,
};

struct area hot, cold;
uint8_t **lookup_table;
static struct exit *exits;
static size_t exit_count;
static struct table blocks, blocks_by_page;

void start_cache(void) {
    int writable = PROT_READ | PROT_WRITE;
    /* The first large mappings lie next to the probe, whose code it has to reach. */
    hot.start = hot.next = reserve(2 * AREA_BYTES, writable | PROT_EXEC, 0);
    cold.start = cold.next = hot.start + AREA_BYTES;
    hot.marks = reserve(MAX_MARKS * sizeof(struct mark), writable, 0);
    cold.marks = reserve(MAX_MARKS / 4 * sizeof(struct mark), writable, 0);
    exits = reserve(MAX_EXITS * sizeof *exits, writable, 0);
}

void start_low_tables(void) {
    int writable = PROT_READ | PROT_WRITE;
    if ((uint64_t)crossing_start - (uint64_t)hot.start + (1ull << 30) > 5ull << 29)
        refuse("the probe found no room beside its own code");
    if (arena->records_stores)
        pm_granules = reserve(GRANULES, writable, MAP_32BIT);
    lookup_table = reserve(LOOKUP_SLOTS * sizeof *lookup_table, writable, MAP_32BIT | MAP_POPULATE);
    for (size_t i = 0; i < LOOKUP_SLOTS; i++)
        lookup_table[i] = (uint8_t *)enter_for_lookup;
}

static void require_room(void) {
    size_t margin = LARGEST_TRANSLATION;
    if (hot.next + margin > hot.start + AREA_BYTES ||
        cold.next + margin > cold.start + AREA_BYTES || hot.mark_count + margin > MAX_MARKS ||
        cold.mark_count + margin > MAX_MARKS / 4 || exit_count + margin > MAX_EXITS)
        refuse("the program runs or generates more code than the probe can hold");
}

bool is_in_cache(uint64_t address) { return address - (uint64_t)hot.start < 2 * AREA_BYTES; }

const struct mark *mark_at(uint64_t address) {
    const struct area *area = address < (uint64_t)cold.start ? &hot : &cold;
    uint64_t offset = address - (uint64_t)area->start;
    for (size_t low = 0, high = __atomic_load_n(&area->mark_count, __ATOMIC_ACQUIRE); low < high;) {
        const struct mark *middle = &area->marks[(low + high) / 2];
        if (middle->offset == offset)
            return middle;
        if (middle->offset < offset)
            low = middle - area->marks + 1;
        else
            high = middle - area->marks;
    }
    return NULL;
}

static void link_exit(struct exit *exit, struct block *target) {
    if (exit->is_linked)
        return;
    exit->is_linked = true;
    exit->next_incoming = target->incoming;
    target->incoming = exit;
    aim(exit->jump, target->code);
}

void emit_exit(struct area *area, uint64_t pc, enum exit_kind kind, void *detail) {
    struct exit *exit = &exits[exit_count];
    *exit = (struct exit){.pc = pc, .jump = area->next, .kind = kind, .detail = detail};
    emit_32(area, 0);
    exit->stub = cold.next;
    EMIT(&cold, PREFIX_GS, 0xc7); /* mov dword */
    emit_context_operand(&cold, 0, IN_CONTEXT(exit));
    emit_32(&cold, exit_count++);
    emit_branch(&cold, JUMP, enter_for_exit);
    aim(exit->jump, exit->stub);
    struct block *target = kind == EXIT_BRANCH ? table_get(&blocks, pc) : NULL;
    if (target)
        link_exit(exit, target);
}

static void drop(struct block *block) {
    if (table_get(&blocks, block->pc) != block)
        return;
    *table_place(&blocks, block->pc) = NULL;
    /* The other targets in this slot come back when they are next looked up. */
    __atomic_store_n(&lookup_table[block->pc % LOOKUP_SLOTS], (uint8_t *)enter_for_lookup,
                     __ATOMIC_RELEASE);
    for (struct exit *exit = block->incoming; exit; exit = exit->next_incoming) {
        aim(exit->jump, exit->stub);
        exit->is_linked = false;
    }
}

void forget_translations(uint64_t start, uint64_t end) {
    /* A block's last instruction may reach into the next page. */
    for (uint64_t page = start / PAGE_BYTES - 1; page < end / PAGE_BYTES; page++) {
        struct block *block = table_get(&blocks_by_page, page + 1);
        if (block)
            *table_place(&blocks_by_page, page + 1) = NULL;
        for (; block; block = block->next_in_page)
            drop(block);
    }
}

/* NULL if the program may not execute `pc`, and so has to fault there. */
static struct block *obtain_block(struct context *context, uint64_t pc) {
    struct block *block = table_get(&blocks, pc);
    if (block)
        return block;
    struct region *region = region_at(pc);
    if (!region && (is_readable(pc) || pc >> 12 == 0xffffffffff600))
        refuse("the program jumps to memory that it did not map, such as the vsyscall page");
    if (!region || !(region->protection & PROT_EXEC))
        return NULL;
    require_room();
    block = allocate(sizeof *block);
    *block = (struct block){.pc = pc, .code = hot.next};
    region->is_translated = true;
    if (!translate(context, block, region))
        return NULL;
    *table_place(&blocks, pc) = block;
    void **first = table_place(&blocks_by_page, pc / PAGE_BYTES + 1);
    block->next_in_page = *first;
    return *first = block;
}

uint64_t code_for(struct context *context, uint64_t pc) {
    lock_probe();
    const struct block *block = obtain_block(context, pc);
    unlock_probe();
    return block ? (uint64_t)block->code : pc;
}

/* Each entry in a slot's chain tests the target in rcx, and passes others on to the next. */
static uint8_t *emit_entry(uint64_t pc) {
    uint8_t *entry = hot.next;
    emit_constant(&hot, RAX, -pc);
    EMIT(&hot, 0x48, LEA, 0x0c, 0x01, JRCXZ, 19); /* lea rcx, [rcx+rax] */
    emit_constant(&hot, RAX, pc);
    EMIT(&hot, 0x48, LEA, 0x0c, 0x01);
    emit_branch(&hot, JUMP, lookup_table[pc % LOOKUP_SLOTS]);
    emit_restore(&hot, RAX);
    emit_restore(&hot, RCX);
    return entry;
}

uint64_t on_lookup(struct context *context, uint64_t pc) {
    lock_probe();
    require_room();
    uint8_t *entry = emit_entry(pc), *following = hot.next;
    const struct block *block = obtain_block(context, pc);
    if (block && block->code != following)
        emit_branch(&hot, JUMP, block->code);
    if (block)
        __atomic_store_n(&lookup_table[pc % LOOKUP_SLOTS], entry, __ATOMIC_RELEASE);
    unlock_probe();
    return block ? (uint64_t)block->code : pc;
}

uint64_t on_exit_taken(struct context *context) {
    struct exit *exit = &exits[context->exit];
    uint64_t pc = exit->pc;
    if (exit->kind == EXIT_REFUSED)
        refuse(exit->detail);
    if (exit->kind == EXIT_SYSTEM_CALL) {
        pc = run_system_call(context, exit->detail, pc);
        /* The translation goes on after the call, which spares the lock. */
        return pc == exit->pc ? (uint64_t)exit->jump + 4 : code_for(context, pc);
    }
    lock_probe();
    if (exit->kind == EXIT_CHANGED)
        drop(exit->detail);
    struct block *block = obtain_block(context, pc);
    if (block && exit->kind == EXIT_BRANCH)
        link_exit(exit, block);
    unlock_probe();
    return block ? (uint64_t)block->code : pc;
}
