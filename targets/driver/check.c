/* The checker for `bento crashtest`.
 *
 * Recovery checks the structure. The index must then hold exactly what the acknowledged operations
 * left, with or without the next one. Last, it must carry out the rest of the script and reopen,
 * which brings out damage in space that was not yet in use. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

struct expected {
    uint64_t key;
    uint64_t value;
    bool present;
};

/* Every key of the script, sorted. */
struct model {
    struct expected *keys;
    size_t count;
};

static int by_key(const void *left, const void *right) {
    uint64_t a = ((const struct expected *)left)->key, b = ((const struct expected *)right)->key;
    return (a > b) - (a < b);
}

static struct model empty_model(struct script script) {
    struct model model = {allocate(script.count, sizeof *model.keys), 0};
    for (size_t i = 0; i < script.count; i++)
        model.keys[i].key = script.operations[i].key;
    qsort(model.keys, script.count, sizeof *model.keys, by_key);
    for (size_t i = 0; i < script.count; i++)
        if (model.count == 0 || model.keys[i].key != model.keys[model.count - 1].key)
            model.keys[model.count++] = model.keys[i];
    return model;
}

static struct expected *entry_for(struct model model, uint64_t key) {
    return bsearch(&(struct expected){.key = key}, model.keys, model.count, sizeof *model.keys,
                   by_key);
}

static void apply(struct model model, struct operation operation) {
    if (operation.action == INSERT || operation.action == REMOVE)
        *entry_for(model, operation.key) =
            (struct expected){operation.key, operation.argument, operation.action == INSERT};
}

static bool agrees(struct kv *kv, const struct expected *expected) {
    uint64_t value;
    bool present = kv_get(kv, expected->key, &value);
    return present == expected->present && (!present || value == expected->value);
}

static void compare_scan(struct kv *kv, struct model model, const char *when) {
    struct kv_pair *pairs = allocate(model.count + 1, sizeof *pairs);
    size_t found = kv_scan(kv, 1, model.count + 1, pairs), next = 0;
    for (const struct expected *each = model.keys; each < model.keys + model.count; each++) {
        if (!each->present)
            continue;
        if (next == found || pairs[next].key != each->key || pairs[next].value != each->value)
            quit(INCONSISTENT, "%s, a scan goes wrong at key %" PRIu64, when, each->key);
        next++;
    }
    if (next != found)
        quit(INCONSISTENT, "%s, a scan finds too many pairs", when);
    free(pairs);
}

static void compare(struct kv *kv, struct model model, const char *when) {
    uint64_t present = 0;
    for (const struct expected *each = model.keys; each < model.keys + model.count; each++) {
        present += each->present;
        if (agrees(kv, each))
            continue;
        if (each->present)
            quit(INCONSISTENT, "%s, key %" PRIu64 " lacks its value %" PRIu64, when, each->key,
                 each->value);
        quit(INCONSISTENT, "%s, key %" PRIu64 " should be absent", when, each->key);
    }
    if (kv_recovered_pairs(kv) != present)
        quit(INCONSISTENT, "%s, there are %" PRIu64 " pairs, not %" PRIu64, when,
             kv_recovered_pairs(kv), present);
    if (kv_ordered)
        compare_scan(kv, model, when);
}

/* Outside a crash test, the whole script counts as acknowledged. */
static size_t acknowledged(struct script script) {
    const char *path = getenv("BENTO_OUTPUT");
    if (!path)
        return script.count;
    FILE *output = fopen(path, "r");
    if (!output)
        quit(BAD_INPUT, "%s: %s", path, strerror(errno));
    size_t lines = 0;
    for (int c; (c = getc(output)) != EOF;)
        lines += c == '\n';
    fclose(output);
    if (lines > script.count)
        quit(BAD_INPUT, "the run gave more answers than the script has operations");
    return lines;
}

static struct kv *recover(struct pool pool, const char *when) {
    const char *error;
    struct kv *kv = kv_open(pool, &error);
    if (!kv)
        quit(INCONSISTENT, "%s, %s", when, error);
    return kv;
}

void check_image(const char *image_path, const char *script_path) {
    struct script script = read_text_script(script_path);
    struct model model = empty_model(script);
    size_t done = acknowledged(script);
    for (size_t i = 0; i < done; i++)
        apply(model, script.operations[i]);

    struct pool pool;
    const char *error = pool_open(image_path, 0, &pool);
    if (error)
        quit(BAD_INPUT, "%s: %s", image_path, error);
    struct kv *kv = recover(pool, "after the crash");
    if (done < script.count && !agrees(kv, entry_for(model, script.operations[done].key)))
        apply(model, script.operations[done]);
    compare(kv, model, "after the crash");

    for (size_t i = done; i < script.count; i++) {
        struct operation operation = script.operations[i];
        apply(model, operation);
        if (operation.action == REMOVE)
            kv_remove(kv, operation.key);
        else if (operation.action == INSERT && !kv_put(kv, operation.key, operation.argument))
            quit(INCONSISTENT, "after the crash, the pool fills up");
    }
    kv_close(kv);
    kv = recover(pool, "after the rest of the script");
    compare(kv, model, "after the rest of the script");
    kv_close(kv);
    pool_close(pool);
    free(model.keys);
}
