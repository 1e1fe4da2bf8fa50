/* Restartable sequences. The kernel restarts a thread that it interrupts inside a range which the
 * program has announced, so a sequence is copied as one piece, and the copy is announced instead.
 * No signal is delivered between the announcement and the end, and the recorder is not called. */
#include "cache.h"

enum { MAX_LEAD = 64, MAX_SEQUENCE = 1024, MAX_STEPS = 256, MAX_DESCRIPTORS = 1 << 16 };

struct descriptor {
    _Alignas(32) uint32_t version;
    uint32_t flags;
    uint64_t start, size, abort;
};

/* The descriptor whose address the instruction takes, for a sequence that follows it closely. */
static const struct descriptor *announced_by(const struct decoded *is) {
    bool is_constant = is_legacy(is, 0, 0xc7) || is_legacy(is, 0, 0xb8 | (is->opcode & 7));
    uint64_t address = is_constant                                    ? (uint64_t)is->immediate
                       : is_legacy(is, 0, LEA) && is->is_rip_relative ? rip_target(is)
                                                                      : 0;
    const struct region *region = address && address % 32 == 0 ? region_at(address) : NULL;
    if (!region || !region->file || region->is_shared || !(region->protection & PROT_READ) ||
        region->file != region_at(is->pc)->file || !is_readable(address))
        return NULL;
    const struct descriptor *found = (const void *)address;
    const struct region *handler = region_at(found->abort);
    bool is_valid = found->version == 0 && found->flags < 8 && handler &&
                    handler->protection & PROT_EXEC && found->size - 1 < MAX_SEQUENCE &&
                    found->abort - found->start >= found->size;
    return is_valid && found->start - next_pc(is) <= MAX_LEAD ? found : NULL;
}

static struct descriptor *new_descriptor(void) {
    static struct descriptor *all;
    static size_t count;
    /* In the low 2 GiB, so that its address fits wherever the original's did. */
    all = all ? all : reserve(MAX_DESCRIPTORS * sizeof *all, PROT_READ | PROT_WRITE, MAP_32BIT);
    if (count == MAX_DESCRIPTORS)
        refuse("the program has too many restartable sequences");
    return &all[count++];
}

static void emit_announcement(struct decoded is, const struct descriptor *copy) {
    if (is.opcode == LEA)
        return emit_constant(&hot, is.reg | is.r << 3, (uint64_t)copy);
    if (is.opcode != 0xc7)
        return emit_constant(&hot, (is.opcode & 7) | is.b << 3, (uint64_t)copy);
    memcpy(&is.bytes[is.length - 4], &copy, 4);
    emit_copy(&hot, &is, MARK_FAULTS);
}

static struct step {
    struct decoded is;
    uint8_t *code, *inner_jump;
} steps[MAX_STEPS];

/* Zero if some instruction cannot run in a copy, or would be missing from the trace. */
static size_t read_steps(uint64_t pc, uint64_t end) {
    size_t count = 0;
    for (int condition; pc < end; pc = next_pc(&steps[count++].is)) {
        struct decoded *is = &steps[count].is;
        if (count == MAX_STEPS || decode_at(is, pc) != DECODED || is_flush_or_fence(is) ||
            is_out_of_reach(&hot, is) ||
            !(goes_straight_on(is) || is_direct_branch(is, &condition)))
            return 0;
    }
    return pc == end ? count : 0;
}

static void aim_inner_jump(const struct step *jump, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (steps[i].is.pc == next_pc(&jump->is) + jump->is.immediate)
            return aim(jump->inner_jump, steps[i].code);
    refuse("a restartable sequence jumps into one of its instructions");
}

bool translate_sequence(const struct decoded *first) {
    const struct descriptor *original = announced_by(first);
    if (!original)
        return false;
    uint64_t end = original->start + original->size;
    size_t count = read_steps(next_pc(first), end);
    if (!count) {
        emit_refusal("a restartable sequence holds a call, a flush or a fence");
        return true;
    }
    struct descriptor *copy = new_descriptor();
    emit_announcement(*first, copy);
    for (struct step *step = steps; step < steps + count; step++) {
        const struct decoded *is = &step->is;
        uint64_t target = next_pc(is) + is->immediate;
        int condition;
        step->code = hot.next;
        step->inner_jump = NULL;
        if (is->pc == original->start)
            copy->start = (uint64_t)hot.next;
        if (!is_direct_branch(is, &condition)) {
            emit_copy(&hot, is, MARK_FAULTS);
        } else if (target < next_pc(first) || target >= end) {
            emit_goto(&hot, condition, target);
        } else {
            EMIT(&hot, condition == ALWAYS ? 0x90 : 0x0f,
                 condition == ALWAYS ? JUMP : 0x80 | condition, 0, 0, 0, 0);
            step->inner_jump = hot.next - 4;
        }
    }
    copy->size = (uint64_t)hot.next - copy->start;
    copy->flags = original->flags;
    emit_goto(&hot, ALWAYS, end);
    for (size_t i = 0; i < count; i++)
        if (steps[i].inner_jump)
            aim_inner_jump(&steps[i], count);

    emit(&hot, (const uint8_t *)original->abort - 4, 4); /* the signature that the kernel checks */
    copy->abort = (uint64_t)hot.next;
    emit_mark(&hot, original->abort, MARK_WHOLE, NO_REGISTER);
    emit_goto(&hot, ALWAYS, original->abort);
    return true;
}
