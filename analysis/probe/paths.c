/* Call paths. They form a tree, whose root is a traced instruction; a child adds one caller. */
#include "probe.h"

enum { MAX_NODES = 1 << 21 };

/* What bento says of an address of code. */
struct place {
    uint32_t number;
    uint32_t base; /* with frame_size, where the caller's stack begins */
    int32_t frame_size, saved_bp;
};

struct node {
    uint64_t pc;
    struct place place;
    struct node *recent, *first_child, *sibling, *parent;
    uint32_t depth, site;
};

static struct table places, roots;
static uint32_t generation = 1, node_count;

void forget_paths(void) {
    table_clear(&places);
    table_clear(&roots);
    generation++;
}

static struct place describe_place(struct context *context, uint64_t pc, bool is_caller) {
    struct place **known = (struct place **)table_place(&places, pc << 1 | is_caller);
    if (!*known) {
        const struct region *region = region_at(pc);
        const struct file *file = region && region->protection & PROT_EXEC ? region->file : NULL;
        uint64_t *words = context->memory->words;
        words[0] = pc;
        words[1] = is_caller;
        words[2] = file ? file->base : 0;
        append_text(context->memory->text, file ? file->path : "");
        request(context, NEED_FRAME);
        *known = allocate(sizeof **known);
        **known = (struct place){words[0], words[1], words[2], words[3]};
    }
    return **known;
}

static struct node *new_node(struct context *context, uint64_t pc, struct node *parent) {
    struct node *node = allocate(sizeof *node);
    *node = (struct node){.pc = pc, .place = describe_place(context, pc, parent), .parent = parent};
    node->depth = parent ? parent->depth + 1 : 0;
    if (++node_count == MAX_NODES)
        log_loss(context, LOST_PATH);
    if (node->depth == MAX_CALLERS || node_count >= MAX_NODES)
        node->place.base = FRAME_UNKNOWN;
    return node;
}

static struct node *find_child(const struct node *parent, uint64_t pc) {
    struct node *child = __atomic_load_n(&parent->first_child, __ATOMIC_ACQUIRE);
    while (child && child->pc != pc)
        child = child->sibling;
    return child;
}

static struct node *obtain_child(struct context *context, struct node *parent, uint64_t pc) {
    struct node *child = find_child(parent, pc);
    if (!child && node_count < MAX_NODES) {
        lock_probe();
        if (!(child = find_child(parent, pc))) {
            child = new_node(context, pc, parent);
            child->sibling = parent->first_child;
            __atomic_store_n(&parent->first_child, child, __ATOMIC_RELEASE);
        }
        unlock_probe();
    }
    if (child)
        __atomic_store_n(&parent->recent, child, __ATOMIC_RELEASE);
    return child;
}

static void find_root(struct context *context, struct point *point) {
    lock_probe();
    struct node *root = table_get(&roots, point->pc);
    if (!root) {
        root = new_node(context, point->pc, NULL);
        *table_place(&roots, point->pc) = root;
    }
    point->root = root;
    __atomic_store_n(&point->generation, generation, __ATOMIC_RELEASE);
    unlock_probe();
}

/* The collector turns it into a site of the trace when it first meets it. */
static uint32_t write_site(struct context *context, struct node *leaf) {
    uint32_t count = leaf->depth + 1;
    uint32_t site = arena->site_words < SITE_WORDS - 2 * MAX_RINGS * MAX_CALLERS
                        ? __atomic_fetch_add(&arena->site_words, count + 2, __ATOMIC_RELAXED) + 1
                        : 0;
    if (!site) {
        log_loss(context, LOST_PATH);
        return 0;
    }
    arena->sites[site] = count;
    for (const struct node *node = leaf; node; node = node->parent)
        arena->sites[site + 1 + node->depth] = node->place.number;
    __atomic_store_n(&leaf->site, site, __ATOMIC_RELEASE);
    return site;
}

void find_stack(struct context *context) {
    uint64_t sp = context->registers[RSP];
    const struct region *region = region_of(context, sp, false);
    context->stack_start = region ? region->start : sp;
    context->stack_end = region ? region->end : sp;
}

uint32_t site_of(struct context *context, struct point *point) {
    if (__atomic_load_n(&point->generation, __ATOMIC_ACQUIRE) != generation)
        find_root(context, point);
    uint64_t sp = context->registers[RSP], bp = context->registers[RBP];
    if (!is_on_stack(context, sp) || context->regions_version != regions_version)
        find_stack(context);
    struct node *node = point->root;
    for (uint64_t bottom = sp - RED_ZONE, end = context->stack_end; node->place.base;) {
        uint64_t top = (node->place.base == FRAME_BP ? bp : sp) + node->place.frame_size;
        if (top < sp + 8 || top > end || top + node->place.saved_bp < bottom)
            break;
        if (node->place.saved_bp)
            bp = *(const uint64_t *)(top + node->place.saved_bp);
        uint64_t pc = *(const uint64_t *)((sp = top) - 8);
        struct node *child = node->recent;
        if (__builtin_expect(!child || child->pc != pc, 0))
            if (!pc || !(child = obtain_child(context, node, pc)))
                break;
        node = child;
    }
    return node->site ? node->site : write_site(context, node);
}
