/* FAST&FAIR (Hwang, Kim, Won and Nam, FAST 2018): a B+-tree with no log and no copy-on-write.
 *
 * FAST shifts a node's sorted entries word by word, and flushes only when it leaves a cache line.
 * Each step leaves at most one key twice, and then the right-hand entry is the true one. (The
 * published design doubles the pointer instead, which forbids equal values.)
 *
 * FAIR splits and merges in place. In between, the right half hangs from the sibling pointer alone,
 * and the left half may still hold copies of its entries.
 *
 * Variant: CACHE_UNAWARE persists every store of a shift. */
#include "index.h"

enum { CAPACITY = 30, HALF = CAPACITY / 2, END = 0, LOWEST_KEY = 1, TALLEST = 32 };

struct node {
    _Alignas(LINE) uint64_t sibling;
    uint64_t low;   /* the node covers the keys from here up to its sibling's `low` */
    uint64_t level; /* 0 for a leaf */
    /* Ended by the key END unless full. An inner node's entries are its children and their `low`.
     */
    _Alignas(sizeof(struct kv_pair)) struct kv_pair entries[CAPACITY];
};

const char index_magic[] = "FASTFA01";
const bool kv_ordered = true;

static struct node *node_at(const struct kv *kv, uint64_t block) {
    return heap_at(&kv->heap, block);
}

static struct node *root_of(const struct kv *kv) { return node_at(kv, kv->heap.header->root); }

static int count_of(const struct node *node) {
    int count = 0;
    while (count < CAPACITY && node->entries[count].key != END)
        count++;
    return count;
}

/* How many of the node's keys are at most `key`. Subtracting one makes END the largest. */
static int rank(const struct node *node, uint64_t key) {
    int count = 0;
    while (count < CAPACITY && node->entries[count].key - 1 < key)
        count++;
    return count;
}

static uint64_t descend(const struct kv *kv, uint64_t key, uint64_t level) {
    uint64_t block = kv->heap.header->root;
    for (uint64_t above = root_of(kv)->level; above > level; above--) {
        const struct node *node = node_at(kv, block);
        block = node->entries[rank(node, key) - 1].value;
    }
    return block;
}

static struct node *covering(const struct kv *kv, uint64_t key, uint64_t level) {
    return node_at(kv, descend(kv, key, level));
}

static bool starts_line(const struct kv_pair *entry) { return (uintptr_t)entry % LINE == 0; }

static void shift_word(uint64_t *word, uint64_t value, bool leaves_line) {
    store(word, value);
#ifdef CACHE_UNAWARE
    leaves_line = true;
#endif
    if (leaves_line)
        persist_line(word);
}

static void insert_entry(struct node *node, struct kv_pair pair) {
    struct kv_pair *entries = node->entries;
    int count = count_of(node), place = rank(node, pair.key);
    if (count + 1 < CAPACITY && entries[count + 1].key != END)
        shift_word(&entries[count + 1].key, END, starts_line(&entries[count + 1]));
    for (int i = count; i > place; i--) {
        shift_word(&entries[i].value, entries[i - 1].value, false);
        shift_word(&entries[i].key, entries[i - 1].key, starts_line(&entries[i]));
    }
    shift_word(&entries[place].value, pair.value, false);
    commit(&entries[place].key, pair.key);
}

static void remove_entry(struct node *node, int place) {
    struct kv_pair *entries = node->entries;
    int last = count_of(node) - 1;
    for (int i = place; i < last; i++) {
        shift_word(&entries[i].key, entries[i + 1].key, false);
        shift_word(&entries[i].value, entries[i + 1].value, starts_line(&entries[i + 1]));
    }
    commit(&entries[last].key, END);
}

/* Returns a durable node that nothing points to yet, or 0 when the pool is full. */
static uint64_t new_node(struct kv *kv, const struct node *content) {
    uint64_t block = heap_allocate(&kv->heap, sizeof *content);
    if (block) {
        *node_at(kv, block) = *content;
        persist_draft(node_at(kv, block), sizeof *content);
    }
    return block;
}

static bool new_root(struct kv *kv, const struct node *content) {
    uint64_t block = new_node(kv, content);
    if (block)
        commit(&kv->heap.header->root, block);
    return block != 0;
}

/* Returns the node of `level` for `key`, with a free entry, or NULL when the pool is full.
 * Parents split first, so only one node at a time is missing from its parent, which has room. */
static struct node *with_room(struct kv *kv, uint64_t key, uint64_t level) {
    if (level > root_of(kv)->level) {
        struct node root = {.low = LOWEST_KEY, .level = level};
        root.entries[0] = (struct kv_pair){LOWEST_KEY, kv->heap.header->root};
        return new_root(kv, &root) ? root_of(kv) : NULL;
    }
    struct node *node = covering(kv, key, level);
    if (count_of(node) < CAPACITY)
        return node;
    struct node *parent = with_room(kv, key, level + 1);
    if (!parent)
        return NULL;
    struct node right = {.sibling = node->sibling, .low = node->entries[HALF].key, .level = level};
    for (int i = HALF; i < CAPACITY; i++)
        right.entries[i - HALF] = node->entries[i];
    uint64_t block = new_node(kv, &right);
    if (!block)
        return NULL;
    commit(&node->sibling, block);
    commit(&node->entries[HALF].key, END);
    insert_entry(parent, (struct kv_pair){right.low, block});
    return key < right.low ? node : node_at(kv, block);
}

/* A split in reverse, so recovery undoes an unfinished merge by finishing that split. */
static bool merge_with_left(struct kv *kv, struct node *parent, int place) {
    uint64_t block = parent->entries[place].value;
    struct node *left = node_at(kv, parent->entries[place - 1].value), *right = node_at(kv, block);
    int kept = count_of(left), moved = count_of(right);
    if (kept + moved >= CAPACITY * 3 / 4)
        return false;
    remove_entry(parent, place);
    if (moved > 0) {
        struct kv_pair *tail = &left->entries[kept];
        store(&tail[0].value, right->entries[0].value);
        for (int i = 1; i <= moved; i++)
            tail[i] = right->entries[i];
        persist_draft(tail, (moved + 1) * sizeof *tail);
        commit(&tail[0].key, right->entries[0].key);
    }
    commit(&left->sibling, right->sibling);
    heap_free(&kv->heap, block, sizeof *right);
    return true;
}

static void rebalance(struct kv *kv, uint64_t key) {
    for (uint64_t level = 1; level <= root_of(kv)->level; level++) {
        struct node *parent = covering(kv, key, level);
        int place = rank(parent, key) - 1, count = count_of(parent);
        bool merged = (place > 0 && merge_with_left(kv, parent, place)) ||
                      (place + 1 < count && merge_with_left(kv, parent, place + 1));
        if (!merged && count > 1)
            break;
    }
    while (root_of(kv)->level > 0 && count_of(root_of(kv)) == 1) {
        uint64_t block = kv->heap.header->root;
        commit(&kv->heap.header->root, root_of(kv)->entries[0].value);
        heap_free(&kv->heap, block, sizeof(struct node));
    }
}

static struct kv_pair *find(struct node *leaf, uint64_t key) {
    int place = rank(leaf, key) - 1;
    return place >= 0 && leaf->entries[place].key == key ? &leaf->entries[place] : NULL;
}

bool kv_put(struct kv *kv, uint64_t key, uint64_t value) {
    struct node *leaf = covering(kv, key, 0);
    struct kv_pair *entry = find(leaf, key);
    if (entry) {
        commit(&entry->value, value);
        return true;
    }
    if (count_of(leaf) == CAPACITY && !(leaf = with_room(kv, key, 0)))
        return false;
    insert_entry(leaf, (struct kv_pair){key, value});
    return true;
}

bool kv_get(struct kv *kv, uint64_t key, uint64_t *value) {
    struct kv_pair *entry = find(covering(kv, key, 0), key);
    if (entry)
        *value = entry->value;
    return entry != NULL;
}

bool kv_remove(struct kv *kv, uint64_t key) {
    struct node *leaf = covering(kv, key, 0);
    struct kv_pair *entry = find(leaf, key);
    if (!entry)
        return false;
    remove_entry(leaf, entry - leaf->entries);
    if (count_of(leaf) < HALF)
        rebalance(kv, key);
    return true;
}

size_t kv_scan(struct kv *kv, uint64_t from, size_t limit, struct kv_pair *pairs) {
    size_t found = 0;
    for (uint64_t block = descend(kv, from, 0); block && found < limit;) {
        const struct node *leaf = node_at(kv, block);
        for (int i = 0; i < CAPACITY && leaf->entries[i].key != END && found < limit; i++)
            if (leaf->entries[i].key >= from)
                pairs[found++] = leaf->entries[i];
        block = leaf->sibling;
    }
    return found;
}

/* Finishes a shift, and drops the entries that the sibling has taken over. */
static const char *recover_node(struct kv *kv, struct node *node) {
    const struct kv_pair *entries = node->entries;
    if (node->sibling) {
        uint64_t high = node_at(kv, node->sibling)->low;
        if (high <= node->low)
            return "siblings are out of order";
        if (rank(node, high - 1) < count_of(node))
            commit(&node->entries[rank(node, high - 1)].key, END);
    }
    for (int i = 1; i < CAPACITY && entries[i - 1].key != END; i++)
        if (entries[i].key == entries[i - 1].key)
            remove_entry(node, i - 1);
    for (int i = 0, count = count_of(node); i < count; i++)
        if (i == 0 ? entries[0].key < node->low : entries[i].key <= entries[i - 1].key)
            return "a node's keys are out of order";
    return node->level > 0 && entries[0].key != node->low ? "a node lacks its first child" : NULL;
}

/* Adds the node to its parent if a split stopped short of that, and counts it in *children. */
static const char *recover_link(struct kv *kv, uint64_t block, uint64_t *children) {
    const struct node *node = node_at(kv, block);
    struct node *parent = covering(kv, node->low, node->level + 1);
    struct kv_pair *entry = find(parent, node->low);
    if (entry)
        return entry->value == block ? NULL : "a parent and a sibling disagree";
    if (count_of(parent) == CAPACITY)
        return "a node has no parent";
    insert_entry(parent, (struct kv_pair){node->low, block});
    ++*children;
    return NULL;
}

/* The levels above are sound. *entries holds the count of their lowest, and receives this one's. */
static const char *recover_level(struct kv *kv, uint64_t level, uint64_t *entries) {
    uint64_t first = descend(kv, LOWEST_KEY, level), children = *entries, nodes = 0;
    bool is_root = level == root_of(kv)->level;
    for (uint64_t block = first; nodes == 0 || block; block = node_at(kv, block)->sibling, nodes++)
        if (!(is_root && nodes == 0) && !heap_claim(&kv->heap, block, sizeof(struct node)))
            return "a node is not a valid block";
    if (node_at(kv, first)->low != LOWEST_KEY)
        return "a level does not start at the lowest key";
    *entries = 0;
    for (uint64_t block = first; block; block = node_at(kv, block)->sibling) {
        struct node *node = node_at(kv, block);
        const char *error = node->level == level ? recover_node(kv, node) : "a level is wrong";
        if (error || (!is_root && (error = recover_link(kv, block, &children))))
            return error;
        *entries += count_of(node);
    }
    return nodes == children ? NULL : "a level's nodes are not its parents' children";
}

const char *index_start(struct kv *kv) {
    heap_sign(&kv->heap, index_magic);
    if (!kv->heap.header->root)
        return new_root(kv, &(struct node){.low = LOWEST_KEY}) ? NULL : "the pool is full";
    if (!heap_claim(&kv->heap, kv->heap.header->root, sizeof(struct node)) ||
        root_of(kv)->level > TALLEST)
        return "the root is not a valid block";
    uint64_t entries = 1;
    for (int level = root_of(kv)->level; level >= 0; level--) {
        const char *error = recover_level(kv, level, &entries);
        if (error)
            return error;
    }
    kv->recovered_pairs = entries;
    return NULL;
}

size_t kv_pool_bytes(uint64_t keys) { return (64 << 10) + 56 * keys; }
