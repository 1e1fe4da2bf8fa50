/* Writing machine code. None of it changes a flag, or memory of the program's. */
#include "cache.h"

enum { REX_W = 0x48, REX_R = 4, REX_X = 2, REX_B = 1, VEX_NOT_B = 0x20 };

void emit(struct area *area, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        ((volatile uint8_t *)area->next)[i] = ((const uint8_t *)bytes)[i];
    area->next += size;
}

void emit_32(struct area *area, uint32_t value) { emit(area, &value, sizeof value); }

void emit_mark(struct area *area, uint64_t pc, enum mark_kind kind, int borrowed) {
    uint32_t offset = area->next - area->start;
    if (area->mark_count && area->marks[area->mark_count - 1].offset == offset)
        return;
    area->marks[area->mark_count] = (struct mark){pc, offset, kind, borrowed};
    __atomic_store_n(&area->mark_count, area->mark_count + 1, __ATOMIC_RELEASE);
}

/* One store, which other threads see whole unless the field crosses a cache line. */
void aim(uint8_t *distance, const void *target) {
    int32_t value = (const uint8_t *)target - (distance + sizeof value);
    __asm__ volatile("movl %1, (%0)" : : "r"(distance), "r"(value) : "memory");
}

void emit_branch(struct area *area, uint8_t opcode, const void *target) {
    EMIT(area, opcode, 0, 0, 0, 0);
    aim(area->next - 4, target);
}

void emit_goto(struct area *area, int condition, uint64_t pc) {
    while (((uint64_t)area->next + (condition == ALWAYS ? 1 : 2)) % LINE_BYTES > LINE_BYTES - 4)
        EMIT(area, 0x90);
    if (condition == ALWAYS)
        EMIT(area, JUMP);
    else
        EMIT(area, 0x0f, 0x80 | condition);
    emit_exit(area, pc, EXIT_BRANCH, NULL);
}

void emit_constant(struct area *area, int reg, uint64_t value) {
    EMIT(area, REX_W | (reg >= R8 ? REX_B : 0), 0xb8 | (reg & 7));
    emit(area, &value, sizeof value);
}

void emit_context_operand(struct area *area, int reg, size_t offset) {
    EMIT(area, (reg & 7) << 3 | 4, 0x25);
    emit_32(area, offset);
}

void emit_move(struct area *area, uint8_t opcode, int reg, size_t offset_in_context) {
    EMIT(area, PREFIX_GS, REX_W | (reg >= R8 ? REX_R : 0), opcode);
    emit_context_operand(area, reg, offset_in_context);
}

void emit_save(struct area *area, int reg) { emit_move(area, STORE, reg, AT_REGISTER(reg)); }

void emit_restore(struct area *area, int reg) { emit_move(area, LOAD, reg, AT_REGISTER(reg)); }

uint64_t rip_target(const struct decoded *is) {
    uint64_t target = next_pc(is) + is->displacement;
    return is->has_short_address ? (uint32_t)target : target;
}

static bool is_near(const struct area *area, const struct decoded *is) {
    uint64_t margin = 1 << 10, reach = (1ull << 31) - margin;
    return !is->has_short_address && rip_target(is) - (uint64_t)area->next + reach < 2 * reach;
}

void emit_operand(struct area *area, uint8_t opcode, const struct decoded *is, int scale) {
    bool is_far = is->is_rip_relative && !is_near(area, is);
    if (is_far)
        emit_constant(area, RCX, rip_target(is));
    if (opcode == LOAD)
        emit_mark(area, is->pc, MARK_FAULTS, RCX);
    if (opcode == LOAD && is->segment)
        EMIT(area, is->segment);
    if (is_far) {
        EMIT(area, REX_W, opcode, RCX << 3 | RCX);
        return;
    }
    if (is->has_short_address)
        EMIT(area, 0x67);
    /* EVEX scales a one-byte displacement, so that is widened. */
    int mod = is->mod == 1 ? 2 : is->mod;
    EMIT(area, REX_W | (is->x ? REX_X : 0) | (is->b ? REX_B : 0), opcode,
         mod << 6 | RCX << 3 | is->rm);
    if (mod != 3 && is->rm == 4)
        EMIT(area, is->sib);
    if (is->is_rip_relative)
        emit_32(area, rip_target(is) - (uint64_t)(area->next + 4));
    else if (mod == 2 || (mod == 0 && is->rm == 4 && (is->sib & 7) == 5))
        emit_32(area, is->displacement * (is->mod == 1 ? scale : 1));
}

/* Reaches the operand through a register that no instruction with a ModRM operand implies. */
static void emit_far_copy(struct area *area, const struct decoded *is, enum mark_kind kind) {
    int base = RBP;
    while (base == is->reg || (is->encoding != LEGACY && base == (is->vvvv & 7)))
        base++;
    emit_save(area, base);
    emit_constant(area, base, rip_target(is));
    emit_mark(area, is->pc, kind == MARK_WHOLE ? MARK_FAULTS : kind, base);
    uint8_t *copy = area->next;
    emit(area, is->bytes, is->length);
    if (is->extension_at && is->encoding == LEGACY)
        copy[is->extension_at - 1] &= ~REX_B;
    else if (is->extension_at)
        copy[is->extension_at - 1] |= VEX_NOT_B;
    copy[is->modrm_at] = 2 << 6 | is->reg << 3 | base;
    memset(&copy[is->modrm_at + 1], 0, 4);
    emit_restore(area, base);
}

static bool has_low_target(const struct decoded *is) {
    return rip_target(is) < 1u << 31 && !is->x && is->length < LONGEST_INSTRUCTION;
}

bool is_out_of_reach(const struct area *area, const struct decoded *is) {
    return is->is_rip_relative && !is_near(area, is) && !has_low_target(is);
}

void emit_copy(struct area *area, const struct decoded *is, enum mark_kind kind) {
    if (is_out_of_reach(area, is)) {
        emit_far_copy(area, is, kind);
        return;
    }
    emit_mark(area, is->pc, kind, NO_REGISTER);
    if (is->is_rip_relative && !is_near(area, is)) {
        emit(area, is->bytes, is->modrm_at);
        emit_context_operand(area, is->reg, rip_target(is)); /* an absolute address, without gs */
        emit(area, is->bytes + is->modrm_at + 5, is->length - is->modrm_at - 5);
        return;
    }
    uint8_t *copy = area->next;
    emit(area, is->bytes, is->length);
    int32_t distance = rip_target(is) - (uint64_t)area->next;
    if (is->is_rip_relative)
        __builtin_memcpy(&copy[is->modrm_at + 1], &distance, sizeof distance);
}
