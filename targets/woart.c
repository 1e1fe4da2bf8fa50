/* WOART (Lee, Lim, Song, Nam and Noh, FAST 2017): an adaptive radix tree over a key's 8 bytes.
 *
 * A node has room for 4, 16, 48 or 256 children, and is copied into the next size when full. Every
 * change is committed by one 8-byte store: to the word that says which children exist, or to the
 * parent's pointer. Paths are compressed. A header holds all the key bytes above its node, not only
 * the skipped ones, so it stays true when the path above is split or joined. */
#include <emmintrin.h>
#include <string.h>

#include "index.h"

enum kind { NODE4, NODE16, NODE48, NODE256 };

/* A child is 0, a node's block, or the block of a kv_pair plus LEAF. */
enum { LEAF = 1, KEY_BYTES = 8, FANOUT = 256 };

struct node {
    /* From the top: 7 bytes of key prefix, 6 bits of depth, and 2 bits of kind. */
    uint64_t header;
    union {
        /* Bytes 0 to 3 of `slots` are key bytes, and bits 32 to 35 say which are in use. */
        struct {
            uint64_t slots, children[4];
        } n4;
        struct {
            uint64_t bitmap;
            uint8_t bytes[16];
            uint64_t children[16];
        } n16;
        /* A key byte's slot is its child's place plus one, or 0. */
        struct {
            uint64_t slots[FANOUT / 8], children[48];
        } n48;
        struct {
            uint64_t children[FANOUT];
        } n256;
    };
};

#define NODE_BYTES(member) (sizeof(uint64_t) + sizeof((struct node *)0)->member)
static const size_t node_bytes[] = {NODE_BYTES(n4), NODE_BYTES(n16), NODE_BYTES(n48),
                                    NODE_BYTES(n256)};

/* What links a child into a node: a pointer that must be durable first, and then the commit. */
struct link {
    uint64_t *pointer;
    uint64_t *word;
    uint64_t value;
};

const char index_magic[] = "WOARTR01";
const bool kv_ordered = false;

#ifdef EXPERT

static void write_back(const void *start, size_t bytes) { flush_range(start, bytes); }

static void commit_word(uint64_t *word, uint64_t value) { commit(word, value); }

#else

__attribute__((noinline)) static void flush_buffer(const void *start, size_t bytes, bool fenced) {
    if (fenced)
        persist_draft(start, bytes);
    else
        flush_range(start, bytes);
}

static void write_back(const void *start, size_t bytes) { flush_buffer(start, bytes, false); }

static void commit_word(uint64_t *word, uint64_t value) {
    store(word, value);
    flush_buffer(word, sizeof *word, true);
}

#endif

static enum kind kind_of(const struct node *node) { return node->header & 3; }

static int depth_of(const struct node *node) { return (node->header & 0xff) >> 2; }

static uint8_t byte_at(uint64_t key, int depth) { return key >> (56 - 8 * depth); }

static uint64_t prefix_of(uint64_t key, int depth) { return key & ~(UINT64_MAX >> 8 * depth); }

static bool covers(const struct node *node, uint64_t key) {
    return prefix_of(key ^ node->header, depth_of(node)) == 0;
}

static uint64_t with_byte(uint64_t word, int place, uint8_t byte) {
    return (word & ~(0xffull << 8 * place)) | (uint64_t)byte << 8 * place;
}

static uint8_t slot48(const struct node *node, uint8_t byte) {
    return ((const uint8_t *)node->n48.slots)[byte];
}

static unsigned matches(__m128i bytes, uint8_t byte) {
    return _mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_set1_epi8(byte)));
}

static uint64_t *find_child(struct node *node, uint8_t byte) {
    unsigned found;
    switch (kind_of(node)) {
    case NODE4:
        found = matches(_mm_cvtsi32_si128(node->n4.slots), byte) & node->n4.slots >> 32 & 0xf;
        return found ? &node->n4.children[__builtin_ctz(found)] : NULL;
    case NODE16:
        found = matches(_mm_loadu_si128((const void *)node->n16.bytes), byte) & node->n16.bitmap;
        return found ? &node->n16.children[__builtin_ctz(found)] : NULL;
    case NODE48:
        return slot48(node, byte) ? &node->n48.children[slot48(node, byte) - 1] : NULL;
    default:
        return node->n256.children[byte] ? &node->n256.children[byte] : NULL;
    }
}

/* A bit for each place in use, in a node other than the largest. */
static uint64_t used_places(const struct node *node) {
    if (kind_of(node) != NODE48)
        return kind_of(node) == NODE4 ? node->n4.slots >> 32 : node->n16.bitmap;
    uint64_t used = 0;
    for (int byte = 0; byte < FANOUT; byte++)
        used |= 1ull << slot48(node, byte);
    return used >> 1;
}

/* Writes the child into a free place, where it stays unseen. No `word` means a full node. */
static struct link draft_child(struct node *node, uint8_t byte, uint64_t child) {
    if (kind_of(node) == NODE256)
        return (struct link){NULL, &node->n256.children[byte], child};
    int place = __builtin_ctzll(~used_places(node));
    struct link link = {0};
    if (kind_of(node) == NODE4 && place < 4) {
        uint64_t slots = with_byte(node->n4.slots, place, byte) | 1ull << (32 + place);
        link = (struct link){&node->n4.children[place], &node->n4.slots, slots};
    } else if (kind_of(node) == NODE16 && place < 16) {
        /* The byte shares a line with the bitmap, so it persists no later than the commit. */
        *(volatile uint8_t *)&node->n16.bytes[place] = byte;
        uint64_t bitmap = node->n16.bitmap | 1u << place;
        link = (struct link){&node->n16.children[place], &node->n16.bitmap, bitmap};
    } else if (kind_of(node) == NODE48 && place < 48) {
        uint64_t *word = &node->n48.slots[byte / 8];
        link =
            (struct link){&node->n48.children[place], word, with_byte(*word, byte % 8, place + 1)};
    }
    if (link.pointer)
        store(link.pointer, child);
    return link;
}

/* For a node that nothing points to yet. */
static void add_child(struct node *node, uint8_t byte, uint64_t child) {
    struct link link = draft_child(node, byte, child);
    *link.word = link.value;
}

static void unlink_child(struct node *node, uint8_t byte, uint64_t *pointer) {
    switch (kind_of(node)) {
    case NODE4:
        commit_word(&node->n4.slots, node->n4.slots ^ 1ull << (32 + (pointer - node->n4.children)));
        break;
    case NODE16:
        commit_word(&node->n16.bitmap, node->n16.bitmap ^ 1u << (pointer - node->n16.children));
        break;
    case NODE48:
        commit_word(&node->n48.slots[byte / 8], with_byte(node->n48.slots[byte / 8], byte % 8, 0));
        break;
    default:
        commit_word(pointer, 0);
    }
}

static uint64_t new_node(struct kv *kv, enum kind kind, uint64_t key, int depth) {
    uint64_t block = heap_allocate(&kv->heap, node_bytes[kind]);
    if (block) {
        struct node *node = memset(heap_at(&kv->heap, block), 0, node_bytes[kind]);
        node->header = prefix_of(key, depth) | depth << 2 | kind;
    }
    return block;
}

static struct kv_pair *leaf_at(const struct kv *kv, uint64_t child) {
    return heap_at(&kv->heap, child - LEAF);
}

/* Where a search ends: at an empty root, a leaf, a node off the key's path, or a missing child. */
struct trail {
    uint64_t *pointer;
    uint64_t *parent; /* the pointer to the node that holds `pointer`, or NULL */
};

static struct trail search(const struct kv *kv, uint64_t key) {
    struct trail trail = {&kv->heap.header->root, NULL};
    while (*trail.pointer && !(*trail.pointer & LEAF)) {
        struct node *node = heap_at(&kv->heap, *trail.pointer);
        uint64_t *next = covers(node, key) ? find_child(node, byte_at(key, depth_of(node))) : NULL;
        if (!next)
            break;
        trail = (struct trail){next, trail.pointer};
    }
    return trail;
}

static struct kv_pair *found_pair(const struct kv *kv, struct trail trail, uint64_t key) {
    uint64_t child = *trail.pointer;
    return child & LEAF && leaf_at(kv, child)->key == key ? leaf_at(kv, child) : NULL;
}

/* Makes a new leaf durable, with one more draft if there is one, and commits both. */
static void publish(struct kv_pair *leaf, const void *draft, size_t bytes, uint64_t *word,
                    uint64_t value) {
    fence();
    write_back(leaf, sizeof *leaf);
    if (draft)
        write_back(draft, bytes);
    fence();
    commit_word(word, value);
}

/* Puts a new node above *pointer, at the first byte where `other` differs from the leaf's key. */
static bool branch(struct kv *kv, uint64_t *pointer, uint64_t other, uint64_t leaf) {
    uint64_t key = leaf_at(kv, leaf)->key;
    int depth = __builtin_clzll(key ^ other) / 8;
    uint64_t block = new_node(kv, NODE4, key, depth);
    if (!block)
        return false;
    struct node *node = heap_at(&kv->heap, block);
    add_child(node, byte_at(other, depth), *pointer);
    add_child(node, byte_at(key, depth), leaf);
    publish(leaf_at(kv, leaf), node, node_bytes[NODE4], pointer, block);
    return true;
}

static bool grow(struct kv *kv, uint64_t *pointer, uint8_t leaf_byte, uint64_t leaf) {
    uint64_t old_block = *pointer;
    struct node *old = heap_at(&kv->heap, old_block);
    enum kind kind = kind_of(old) + 1;
    uint64_t block = new_node(kv, kind, old->header, depth_of(old));
    if (!block)
        return false;
    struct node *node = heap_at(&kv->heap, block);
    for (int byte = 0; byte < FANOUT; byte++) {
        uint64_t *child = find_child(old, byte);
        if (child)
            add_child(node, byte, *child);
    }
    add_child(node, leaf_byte, leaf);
    publish(leaf_at(kv, leaf), node, node_bytes[kind], pointer, block);
    heap_free(&kv->heap, old_block, node_bytes[kind - 1]);
    return true;
}

static bool attach(struct kv *kv, uint64_t *pointer, uint64_t leaf) {
    struct kv_pair *pair = leaf_at(kv, leaf);
    if (!*pointer) {
        publish(pair, NULL, 0, pointer, leaf);
        return true;
    }
    if (*pointer & LEAF)
        return branch(kv, pointer, leaf_at(kv, *pointer)->key, leaf);
    struct node *node = heap_at(&kv->heap, *pointer);
    if (!covers(node, pair->key))
        return branch(kv, pointer, node->header, leaf);
    uint8_t byte = byte_at(pair->key, depth_of(node));
    struct link link = draft_child(node, byte, leaf);
    if (!link.word)
        return grow(kv, pointer, byte, leaf);
    publish(pair, link.pointer, sizeof *link.pointer, link.word, link.value);
    return true;
}

bool kv_put(struct kv *kv, uint64_t key, uint64_t value) {
    struct trail trail = search(kv, key);
    struct kv_pair *pair = found_pair(kv, trail, key);
    if (pair) {
        commit_word(&pair->value, value);
        return true;
    }
    uint64_t block = heap_allocate(&kv->heap, sizeof *pair);
    if (!block)
        return false;
    *leaf_at(kv, block + LEAF) = (struct kv_pair){key, value};
    if (attach(kv, trail.pointer, block + LEAF))
        return true;
    heap_free(&kv->heap, block, sizeof *pair);
    return false;
}

bool kv_get(struct kv *kv, uint64_t key, uint64_t *value) {
    struct kv_pair *pair = found_pair(kv, search(kv, key), key);
    if (pair)
        *value = pair->value;
    return pair != NULL;
}

/* The node's only child besides `leaving`, or 0 if it has more. */
static uint64_t last_other_child(struct node *node, uint64_t leaving) {
    uint64_t other = 0;
    for (int byte = 0; byte < FANOUT; byte++) {
        uint64_t *child = find_child(node, byte);
        if (!child || *child == leaving)
            continue;
        if (other)
            return 0;
        other = *child;
    }
    return other;
}

bool kv_remove(struct kv *kv, uint64_t key) {
    struct trail trail = search(kv, key);
    if (!found_pair(kv, trail, key))
        return false;
    uint64_t leaf = *trail.pointer;
    if (trail.parent) {
        uint64_t block = *trail.parent;
        struct node *node = heap_at(&kv->heap, block);
        uint64_t other = last_other_child(node, leaf);
        if (other) {
            commit_word(trail.parent, other);
            heap_free(&kv->heap, block, node_bytes[kind_of(node)]);
        } else {
            unlink_child(node, byte_at(key, depth_of(node)), trail.pointer);
        }
    } else {
        commit_word(trail.pointer, 0);
    }
    heap_free(&kv->heap, leaf - LEAF, sizeof(struct kv_pair));
    return true;
}

size_t kv_scan(struct kv *kv, uint64_t from, size_t limit, struct kv_pair *pairs) {
    (void)kv, (void)from, (void)limit, (void)pairs;
    return 0;
}

/* No crash leaves anything to repair. Every key below must start with `depth` bytes of `path`. */
static const char *recover(struct kv *kv, uint64_t child, uint64_t path, int depth) {
    if (child & LEAF) {
        if (!heap_claim(&kv->heap, child - LEAF, sizeof(struct kv_pair)))
            return "a leaf is not a valid block";
        kv->recovered_pairs++;
        uint64_t stray = leaf_at(kv, child)->key ^ path;
        return (depth < KEY_BYTES ? prefix_of(stray, depth) : stray) ? "a leaf is astray" : NULL;
    }
    if (!heap_claim(&kv->heap, child, sizeof(uint64_t)))
        return "a node is not a valid block";
    heap_free(&kv->heap, child, sizeof(uint64_t));
    struct node *node = heap_at(&kv->heap, child);
    if (!heap_claim(&kv->heap, child, node_bytes[kind_of(node)]))
        return "a node is not a valid block";
    int own = depth_of(node), children = 0;
    if (own < depth || own >= KEY_BYTES || prefix_of(node->header ^ path, depth))
        return "a node's prefix is not its path";
    for (int byte = 0; byte < FANOUT; byte++) {
        if (kind_of(node) == NODE48 && slot48(node, byte) > 48)
            return "a slot names a child that does not exist";
        uint64_t *below = find_child(node, byte);
        if (!below)
            continue;
        children++;
        uint64_t longer = with_byte(prefix_of(node->header, own), KEY_BYTES - 1 - own, byte);
        const char *error = recover(kv, *below, longer, own + 1);
        if (error)
            return error;
    }
    if (kind_of(node) != NODE256 && children != __builtin_popcountll(used_places(node)))
        return "a node has a key byte twice";
    return children < 2 ? "a node does not branch" : NULL;
}

const char *index_start(struct kv *kv) {
    heap_sign(&kv->heap, index_magic);
    return kv->heap.header->root ? recover(kv, kv->heap.header->root, 0, 0) : NULL;
}

size_t kv_pool_bytes(uint64_t keys) { return (64 << 10) + 128 * keys; }
