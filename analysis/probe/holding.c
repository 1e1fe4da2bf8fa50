/* Stops a thread just before it makes a chosen store durable. The collector lets it go on.
 *
 * A reader that has done all its work by then would see nothing. So half of the threads are paced:
 * they pause while no writer is held. */
#include "probe.h"

static uint32_t chance_of(uint32_t site) {
    return site ? __atomic_load_n(&arena->sites[site - 1], __ATOMIC_RELAXED) : CHANCE_NONE;
}

static uint32_t draw(struct context *context) {
    context->random += GOLDEN_RATIO;
    return fold(context->random, context->random ^ 0xd1342543de82ef95);
}

static bool is_chosen(struct context *context, uint32_t site, bool is_store) {
    if (chance_of(site) == CHANCE_UNKNOWN) {
        context->memory->words[0] = site;
        context->memory->words[1] = is_store;
        request(context, NEED_CHANCE);
    }
    return chance_of(site) != CHANCE_NONE && draw(context) <= chance_of(site);
}

/* One hold serves all the stores that it delays, and the rarest decides its length. */
static uint32_t rarer(uint32_t site, uint32_t other) {
    return site && chance_of(site) >= chance_of(other) ? site : other;
}

static void hold(struct context *context, uint32_t site) {
    if (arena->rings_open == 1)
        return;
    context->memory->words[0] = site;
    request(context, NEED_RELEASE);
}

void begin_holding(struct context *context) {
    uint32_t number = __atomic_fetch_add(&arena->threads_begun, 1, __ATOMIC_RELAXED);
    context->random = fold((uint64_t)arena->seed << 32 | (number + 1), GOLDEN_RATIO);
    context->is_paced = __builtin_parity((2 * number + 1) & arena->pacing);
    context->pace = arena->stride, context->next_pause = 0;
    context->due_at_fence = 0;
    memset(context->marked, 0, sizeof context->marked);
}

/* A pause may be in vain, as within a lock. The next is then further off, and at another place. */
void pause_if_paced(struct context *context) {
    if (!context->is_paced || context->ring->head < context->next_pause || arena->rings_open == 1)
        return;
    if (arena->may_hold && !arena->writers_held)
        hold(context, 0);
    context->pace = arena->writers_held ? arena->stride : least(2 * context->pace, UINT32_MAX);
    context->next_pause = context->ring->head + draw(context) % context->pace;
}

static struct marked_line *mark_of(struct context *context, uint64_t line) {
    return &context->marked[fold(line, GOLDEN_RATIO) % MARKED_LINES];
}

void mark_for_hold(struct context *context, uint32_t site, uint64_t address, bool is_streamed) {
    uint64_t line = address / LINE_BYTES;
    struct marked_line *mark = mark_of(context, line);
    pause_if_paced(context);
    if (!is_chosen(context, site, true))
        return;
    if (is_streamed)
        context->due_at_fence = rarer(site, context->due_at_fence);
    else
        *mark = (struct marked_line){line, rarer(site, mark->line == line ? mark->site : 0)};
}

void hold_at_flush(struct context *context, uint32_t site, uint64_t address, bool needs_fence) {
    struct marked_line *mark = mark_of(context, address / LINE_BYTES);
    uint32_t due = is_chosen(context, site, false) ? site : 0;
    if (mark->line == address / LINE_BYTES) {
        due = rarer(mark->site, due);
        *mark = (struct marked_line){0};
    }
    if (needs_fence)
        context->due_at_fence = rarer(due, context->due_at_fence);
    else if (due)
        hold(context, due);
}

void hold_at_fence(struct context *context, uint32_t site) {
    uint32_t due = rarer(context->due_at_fence, is_chosen(context, site, false) ? site : 0);
    context->due_at_fence = 0;
    if (due)
        hold(context, due);
}

void hold_at_sync(struct context *context) {
    const struct call *call = &context->watched.call;
    uint64_t start = argument(call, ROLE_START);
    uint64_t size = (argument(call, ROLE_SIZE) + PAGE_BYTES - 1) & -PAGE_BYTES;
    uint32_t due = context->due_at_fence;
    for (struct marked_line *mark = context->marked; mark < context->marked + MARKED_LINES; mark++)
        if (effect_of(call) != EFFECT_MSYNC || mark->line * LINE_BYTES - start < size) {
            due = rarer(mark->site, due);
            *mark = (struct marked_line){0};
        }
    if (due)
        hold(context, due);
}
