/* Level Hashing (Zuo, Hua and Wu, OSDI 2018).
 *
 * A key may live in four buckets: one for each of two hash functions, in a top level and in a
 * bottom level of half the size. Growing adds a new top level and moves only the old bottom's
 * pairs. A bucket is one cache line, and its token word says which slots hold a pair.
 *
 * Variants: OPTIMIZED flushes a line once, FF fences every flush, and SFF persists every store. */
#include "index.h"

enum { SLOTS = 3, ALL_SLOTS = (1 << SLOTS) - 1, HASHES = 2, CANDIDATES = 4, FIRST_TOP_BUCKETS = 8 };

struct bucket {
    _Alignas(LINE) struct kv_pair slots[SLOTS];
    uint64_t tokens;
};

/* Replaced as a whole when the table grows. */
struct levels {
    uint64_t top_buckets;
    uint64_t top;
    uint64_t bottom;
    uint64_t draining; /* the former bottom level, until it is empty */
};

struct place {
    struct bucket *bucket;
    int slot;
};

const char index_magic[] = "LEVELH01";
const bool kv_ordered = false;

static struct levels *levels_of(const struct kv *kv) {
    return heap_at(&kv->heap, kv->heap.header->root);
}

#ifndef EXPERT
__attribute__((noinline)) static void flush_word(const uint64_t *word) { flush(word); }
#endif

static void persist_word(const uint64_t *word) {
#ifdef EXPERT
    persist_line(word);
#else
    flush_word(word);
    fence();
#endif
}

static void commit_word(uint64_t *word, uint64_t value) {
    store(word, value);
    persist_word(word);
}

/* Fills a free slot, then sets the bucket's tokens. A line's stores persist in order, so the
 * flushes can all wait until the end. */
static void write_pair(struct bucket *bucket, int slot, struct kv_pair pair, uint64_t tokens) {
    struct kv_pair *draft = &bucket->slots[slot];
#ifdef SFF
    commit_word(&draft->key, pair.key);
    commit_word(&draft->value, pair.value);
#else
    store(&draft->key, pair.key);
    store(&draft->value, pair.value);
#endif
    store(&bucket->tokens, tokens);
#if defined(FF)
    persist_word(&draft->key);
    persist_word(&draft->value);
#elif !defined(SFF) && !defined(OPTIMIZED) && !defined(EXPERT)
    flush_word(&draft->key);
    flush_word(&draft->value);
#endif
    persist_word(&bucket->tokens);
}

static bool is_full(const struct bucket *bucket) { return bucket->tokens == ALL_SLOTS; }

static bool holds(const struct bucket *bucket, int slot) { return bucket->tokens >> slot & 1; }

static int free_slot(const struct bucket *bucket) { return __builtin_ctzll(~bucket->tokens); }

static void add_pair(struct bucket *bucket, struct kv_pair pair) {
    int slot = free_slot(bucket);
    write_pair(bucket, slot, pair, bucket->tokens | 1u << slot);
}

static void clear_slot(struct bucket *bucket, int slot) {
    commit_word(&bucket->tokens, bucket->tokens & ~(1u << slot));
}

/* A crash in between leaves two equal pairs, of which recovery drops one. */
static void move_pair(struct bucket *from, int slot, struct bucket *to) {
    add_pair(to, from->slots[slot]);
    clear_slot(from, slot);
}

/* The finaliser of SplitMix64, from two starting points. */
static uint64_t hash(uint64_t key, int which) {
    key += 0x9e3779b97f4a7c15 * (which + 1);
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
    key = (key ^ key >> 27) * 0x94d049bb133111eb;
    return key ^ key >> 31;
}

/* The top level's two come first. */
static void find_candidates(const struct kv *kv, uint64_t key, struct bucket *found[CANDIDATES]) {
    struct bucket *top = heap_at(&kv->heap, levels_of(kv)->top);
    struct bucket *bottom = heap_at(&kv->heap, levels_of(kv)->bottom);
    uint64_t mask = levels_of(kv)->top_buckets - 1;
    for (int which = 0; which < HASHES; which++) {
        found[which] = &top[hash(key, which) & mask];
        found[HASHES + which] = &bottom[hash(key, which) & mask >> 1];
    }
}

static struct place find(const struct kv *kv, uint64_t key) {
    struct bucket *candidates[CANDIDATES];
    find_candidates(kv, key, candidates);
    for (int i = 0; i < CANDIDATES; i++)
        for (int slot = 0; slot < SLOTS; slot++)
            if (candidates[i]->slots[slot].key == key && holds(candidates[i], slot))
                return (struct place){candidates[i], slot};
    return (struct place){NULL, 0};
}

/* The emptier bucket of the highest level that has room for the key, or NULL. */
static struct bucket *roomiest(const struct kv *kv, uint64_t key) {
    struct bucket *candidates[CANDIDATES];
    find_candidates(kv, key, candidates);
    for (int i = 0; i < CANDIDATES; i += HASHES) {
        bool second = __builtin_popcountll(candidates[i + 1]->tokens) <
                      __builtin_popcountll(candidates[i]->tokens);
        if (!is_full(candidates[i + second]))
            return candidates[i + second];
    }
    return NULL;
}

/* One-step movement: frees a slot in one of the key's full buckets by moving a single pair. */
static struct bucket *make_room(struct kv *kv, uint64_t key) {
    struct bucket *candidates[CANDIDATES];
    find_candidates(kv, key, candidates);
    for (int i = 0; i < CANDIDATES; i++) {
        for (int slot = 0; slot < SLOTS; slot++) {
            struct bucket *other = roomiest(kv, candidates[i]->slots[slot].key);
            if (other) {
                move_pair(candidates[i], slot, other);
                return candidates[i];
            }
        }
    }
    return NULL;
}

static uint64_t level_bytes(uint64_t buckets) { return buckets * sizeof(struct bucket); }

static uint64_t new_level(struct kv *kv, uint64_t buckets) {
    uint64_t level = heap_allocate(&kv->heap, level_bytes(buckets));
    if (!level)
        return 0;
    struct bucket *first = heap_at(&kv->heap, level);
#ifdef SFF
    for (uint64_t i = 0; i < buckets; i++)
        commit_word(&first[i].tokens, 0);
#else
    for (uint64_t i = 0; i < buckets; i++)
        store(&first[i].tokens, 0);
    persist_draft(first, level_bytes(buckets));
#endif
    return level;
}

/* Puts a new top level above `bottom`. */
static bool add_level(struct kv *kv, uint64_t buckets, uint64_t bottom, uint64_t draining) {
    uint64_t block = heap_allocate(&kv->heap, sizeof(struct levels));
    if (!block)
        return false;
    uint64_t top = new_level(kv, buckets);
    if (!top) {
        heap_free(&kv->heap, block, sizeof(struct levels));
        return false;
    }
    struct levels *draft = heap_at(&kv->heap, block);
    *draft = (struct levels){buckets, top, bottom, draining};
    persist_draft(draft, sizeof *draft);
    commit_word(&kv->heap.header->root, block);
    return true;
}

/* A pair keeps the hash function that placed it. Each new bucket then receives from only one old
 * bucket, so it has room; false means damage. */
static bool drain(struct kv *kv) {
    uint64_t level = levels_of(kv)->draining, buckets = levels_of(kv)->top_buckets / 4;
    struct bucket *old = heap_at(&kv->heap, level);
    for (uint64_t i = 0; i < buckets; i++) {
        for (int slot = 0; slot < SLOTS; slot++) {
            if (!holds(&old[i], slot))
                continue;
            uint64_t key = old[i].slots[slot].key;
            struct bucket *candidates[CANDIDATES];
            find_candidates(kv, key, candidates);
            struct bucket *to = candidates[(hash(key, 0) & (buckets - 1)) != i];
            if (is_full(to))
                return false;
            move_pair(&old[i], slot, to);
        }
    }
    commit_word(&levels_of(kv)->draining, 0);
    heap_free(&kv->heap, level, level_bytes(buckets));
    return true;
}

static bool grow(struct kv *kv) {
    uint64_t old_block = kv->heap.header->root;
    if (!add_level(kv, 2 * levels_of(kv)->top_buckets, levels_of(kv)->top, levels_of(kv)->bottom))
        return false;
    heap_free(&kv->heap, old_block, sizeof(struct levels));
    return drain(kv);
}

static void update(struct place old, struct kv_pair pair) {
    if (is_full(old.bucket)) {
        /* The published design logs here. A value of one word is replaced atomically without. */
        commit_word(&old.bucket->slots[old.slot].value, pair.value);
        return;
    }
    int slot = free_slot(old.bucket);
    write_pair(old.bucket, slot, pair, old.bucket->tokens ^ (1u << old.slot | 1u << slot));
}

bool kv_put(struct kv *kv, uint64_t key, uint64_t value) {
    struct kv_pair pair = {key, value};
    struct place old = find(kv, key);
    if (old.bucket) {
        update(old, pair);
        return true;
    }
    struct bucket *bucket;
    while (!(bucket = roomiest(kv, key)) && !(bucket = make_room(kv, key)))
        if (!grow(kv))
            return false;
    add_pair(bucket, pair);
    return true;
}

bool kv_get(struct kv *kv, uint64_t key, uint64_t *value) {
    struct place place = find(kv, key);
    if (place.bucket)
        *value = place.bucket->slots[place.slot].value;
    return place.bucket != NULL;
}

bool kv_remove(struct kv *kv, uint64_t key) {
    struct place place = find(kv, key);
    if (place.bucket)
        clear_slot(place.bucket, place.slot);
    return place.bucket != NULL;
}

size_t kv_scan(struct kv *kv, uint64_t from, size_t limit, struct kv_pair *pairs) {
    (void)kv, (void)from, (void)limit, (void)pairs;
    return 0;
}

static const char *recover_level(struct kv *kv, uint64_t level, uint64_t buckets) {
    struct bucket *first = heap_at(&kv->heap, level);
    for (uint64_t i = 0; i < buckets; i++) {
        if (first[i].tokens > ALL_SLOTS)
            return "a token names a slot that does not exist";
        for (int slot = 0; slot < SLOTS; slot++) {
            if (!holds(&first[i], slot))
                continue;
            struct kv_pair pair = first[i].slots[slot];
            if ((hash(pair.key, 0) & (buckets - 1)) != i &&
                (hash(pair.key, 1) & (buckets - 1)) != i)
                return "a key is in the wrong bucket";
            struct place found = find(kv, pair.key);
            if (!found.bucket || (found.bucket == &first[i] && found.slot == slot))
                kv->recovered_pairs++;
            else if (found.bucket->slots[found.slot].value == pair.value)
                clear_slot(&first[i], slot);
            else
                return "a key has two values";
        }
    }
    return NULL;
}

static const char *recover(struct kv *kv) {
    if (!heap_claim(&kv->heap, kv->heap.header->root, sizeof(struct levels)))
        return "the root is not a valid block";
    uint64_t buckets = levels_of(kv)->top_buckets;
    if (buckets < FIRST_TOP_BUCKETS || buckets > kv->heap.granules || buckets & (buckets - 1))
        return "the number of buckets is impossible";
    uint64_t levels[] = {levels_of(kv)->top, levels_of(kv)->bottom, levels_of(kv)->draining};
    int count = levels_of(kv)->draining ? 3 : 2;
    for (int i = 0; i < count; i++)
        if (!heap_claim(&kv->heap, levels[i], level_bytes(buckets >> i)))
            return "a level is not a valid block";
    for (int i = 0; i < count; i++) {
        const char *error = recover_level(kv, levels[i], buckets >> i);
        if (error)
            return error;
    }
    return levels_of(kv)->draining && !drain(kv) ? "a new level is fuller than it can be" : NULL;
}

static const char *format(struct kv *kv) {
    heap_sign(&kv->heap, index_magic);
    uint64_t bottom = new_level(kv, FIRST_TOP_BUCKETS / 2);
    return bottom && add_level(kv, FIRST_TOP_BUCKETS, bottom, 0) ? NULL : "the pool is full";
}

size_t kv_pool_bytes(uint64_t keys) { return (64 << 10) + 96 * keys; }

const char *index_start(struct kv *kv) { return kv->heap.header->root ? recover(kv) : format(kv); }
