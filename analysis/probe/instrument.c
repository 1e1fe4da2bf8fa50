/* The calls to the recorder that surround flushes, fences, stores and loads. */
#include "cache.h"

enum { CONTEXT_BYTE = 0xc6, LOAD_BYTE = 0x8a, SIB_WITHOUT_INDEX = 4 << 3, CH = 5 };

/* The event that an instruction is, if it is a flush or a fence; else -1. */
static int site_kind(const struct decoded *is) {
    if (!is_legacy(is, 1, 0xae) || is->repeat || is->reg < 6)
        return -1;
    if (!is->has_memory)
        return is->has_short_operand ? -1 : is->reg == 7 ? EVENT_SFENCE : EVENT_MFENCE;
    if (is->has_short_operand)
        return is->reg == 7 ? EVENT_CLFLUSHOPT : EVENT_CLWB;
    return is->reg == 7 ? EVENT_CLFLUSH : -1;
}

bool is_flush_or_fence(const struct decoded *is) { return site_kind(is) >= 0; }

static bool is_masked_move(const struct decoded *is) {
    return is->encoding <= VEX && is->map == 1 && is->opcode == 0xf7;
}

static bool is_non_temporal(const struct decoded *is) {
    uint8_t opcode = is->opcode;
    if (is->map == 1 && is->has_memory)
        return opcode == 0x2b || opcode == 0xc3 || opcode == 0xe7;
    return is_masked_move(is) ||
           (is->has_memory && (is_legacy(is, 2, 0xf8) || is_legacy(is, 2, 0xf9)));
}

static bool is_string_store(const struct decoded *is) {
    return is_legacy(is, 0, is->opcode) && ((is->opcode | 1) == 0xa5 || (is->opcode | 1) == 0xab);
}

static bool has_absolute_address(const struct decoded *is) {
    return is_legacy(is, 0, 0xa0 | (is->opcode & 3));
}

/* Where movs, cmps, lods and scas read. Zero for any other instruction. */
static uint8_t string_sources(const struct decoded *is) {
    uint8_t opcode = is_legacy(is, 0, is->opcode) ? is->opcode | 1 : 0;
    return (opcode == 0xa5 || opcode == 0xa7 || opcode == 0xad ? AT_RSI : 0) |
           (opcode == 0xa7 || opcode == 0xaf ? AT_RDI : 0);
}

static bool is_scatter(const struct decoded *is) {
    return is->encoding == EVEX && is->map == 2 && (is->opcode & 0xfc) == 0xa0;
}

static bool uses_stack_pointer(const struct decoded *is) {
    return is->has_memory && is->rm == 4 && (is->sib & 7) == RSP && !is->b && !is->segment;
}

/* bento decodes one instruction of each kind, with [rax+rcx+1] as its operand. */
static const struct shape *shape_of(struct context *context, const struct decoded *is) {
    bool is_masked = is->evex_last & 7, broadcasts = is->evex_last & 0x10;
    uint32_t key = 1 | is->reg << 1 | is->opcode << 4 | (is->map & 15) << 12 | is->encoding << 16 |
                   is->w << 18 | is->vector_length << 19 | is->has_short_operand << 21 |
                   (is->repeat & 3) << 22 | is->is_locked << 24 | is_masked << 25 |
                   broadcasts << 26 | is->has_memory << 27;
    struct shape *shape = shape_slot(arena, key);
    if (shape->key == key)
        return shape;
    uint8_t *bytes = memset(context->memory->text, 0, sizeof is->bytes);
    memcpy(bytes, is->bytes, is->has_memory ? is->modrm_at : is->length);
    if (is->has_memory)
        memcpy(bytes + is->modrm_at, (uint8_t[]){1 << 6 | is->reg << 3 | 4, RCX << 3, 1}, 3);
    context->memory->words[0] = key;
    request(context, NEED_SHAPE);
    return shape_slot(arena, key);
}

static struct point *new_point(const struct decoded *is) {
    struct point *point = allocate(sizeof *point);
    point->pc = is->pc;
    point->is_in_fs = is->segment == PREFIX_FS && !is_string_store(is);
    return point;
}

/* rcx has been saved, and is restored. */
static void emit_call(struct area *area, const struct point *point, void (*callee)(void)) {
    emit_save(area, RSP);
    emit_move(area, LOAD, RSP, AT_STACK);
    emit_constant(area, RCX, (uint64_t)point);
    emit_branch(area, CALL, callee);
    emit_restore(area, RSP);
}

static void instrument_site(const struct decoded *is) {
    struct point *point = new_point(is);
    point->kind = site_kind(is);
    emit_save(&hot, RCX);
    if (is->has_memory) {
        emit_operand(&hot, LEA, is, 1);
        emit_move(&hot, STORE, RCX, IN_CONTEXT(address));
        /* A flush that is to fault does so here, and not when the recorder reads its line. */
        emit_mark(&hot, is->pc, MARK_FAULTS, RCX);
        if (is->segment)
            EMIT(&hot, is->segment);
        EMIT(&hot, 0x0f, 0xb6, RCX << 3 | RCX); /* movzx ecx, byte [rcx] */
    }
    emit_call(&hot, point, is->has_memory ? call_on_flush : call_on_fence);
    emit_copy(&hot, is, MARK_FAULTS);
}

/* Keeps the vector of indexes, and leaves the rest of the address. */
static void emit_scatter_address(const struct decoded *is, struct point *point) {
    int index = (is->sib >> 3 & 7) | is->x << 3 | !(is->evex_last & 8) << 4;
    uint8_t element = is->w ? 8 : 4;
    point->form = FORM_SCATTER;
    point->scatter_index_size = is->opcode & 1 ? 8 : 4;
    point->scatter_scale = 1 << (is->sib >> 6);
    point->scatter_count = (16 << is->vector_length) / (is->opcode & 1 ? 8 : element);
    point->shape.size = element;
    /* vmovdqu32 gs:[operand], zmm */
    EMIT(&hot, PREFIX_GS, 0x62, 0x61 | !(index & 8) << 7 | !(index & 16) << 4, 0x7e, 0x48, 0x7f);
    emit_context_operand(&hot, index, IN_CONTEXT(operand));
    struct decoded base = *is;
    base.x = false;
    base.sib = (is->sib & 7) | SIB_WITHOUT_INDEX;
    emit_operand(&hot, LEA, &base, point->shape.displacement_scale);
}

static void emit_address(const struct decoded *is, struct point *point) {
    int source = RCX, named = is->reg | is->r << 3;
    if (is_string_store(is) || string_sources(is) || is_masked_move(is)) {
        source = RDI;
    } else if (is_legacy(is, 2, 0xf8)) { /* movdir64b */
        source = named;
    } else if (has_absolute_address(is)) {
        emit_constant(&hot, RCX, is->immediate);
    } else if (is_scatter(is)) {
        emit_scatter_address(is, point);
    } else {
        if (is_legacy(is, 1, 0xa3 | (is->opcode & 0x18))) { /* bt, bts, btr, btc */
            point->form = FORM_BIT_OFFSET;
            emit_move(&hot, STORE, named, IN_CONTEXT(operand));
        }
        emit_operand(&hot, LEA, is, point->shape.displacement_scale);
    }
    emit_move(&hot, STORE, source, IN_CONTEXT(address));
}

/* Leaves rcx zero if the store is far from PM, and no other store is being watched for. */
static void emit_filter(void) {
    /* Three bytes of the address, by aligned loads, since the program may check alignment. */
    size_t granule = IN_CONTEXT(address) + GRANULE_SHIFT / 8;
    EMIT(&hot, 0xb8 | RCX, 0, 0, 0, 0, PREFIX_GS, LOAD_BYTE);
    emit_context_operand(&hot, CH, granule + 2);
    EMIT(&hot, 0x0f, 0xc9, PREFIX_GS, 0x66, LOAD); /* bswap ecx; mov cx */
    emit_context_operand(&hot, RCX, granule);
    EMIT(&hot, 0x0f, 0xb6, 0x89); /* movzx ecx, byte [rcx+granules] */
    emit_32(&hot, (uint64_t)pm_granules);
    if (arena->records_order) {
        EMIT(&hot, PREFIX_GS, LOAD_BYTE);
        emit_context_operand(&hot, CH, IN_CONTEXT(is_watching));
    }
}

static void emit_observed(struct area *area, const struct decoded *is, const struct point *point) {
    bool stores = point->shape.traits & WRITES;
    emit_call(area, point, stores ? call_before_store : call_before_load);
    emit_copy(area, is, MARK_STORING);
    emit_save(area, RCX);
    emit_call(area, point, stores ? call_after_store : call_after_load);
}

static void instrument_access(const struct decoded *is, const struct shape *shape, uint8_t reads) {
    struct point *point = new_point(is);
    point->shape = *shape;
    point->reads = reads;
    emit_save(&hot, RCX);
    emit_address(is, point);
    if (shape->traits & (IS_LOCKED | IS_REPEATED) || point->form || reads > AT_OPERAND ||
        arena->all_is_pm) {
        emit_observed(&hot, is, point);
        return;
    }
    emit_filter();
    EMIT(&hot, JRCXZ, 5);
    emit_branch(&hot, JUMP, cold.next);
    emit_restore(&hot, RCX);
    emit_copy(&hot, is, MARK_FAULTS);
    emit_observed(&cold, is, point);
    emit_branch(&cold, JUMP, hot.next);
}

/* Code, thread-local storage and the stack are never in a pool. */
static uint8_t sources_of(const struct decoded *is, const struct shape *shape) {
    if (!arena->records_loads || !(shape->traits & READS) || is->is_rip_relative || is->segment ||
        uses_stack_pointer(is) || is_legacy(is, 2, 0xf8))
        return 0;
    return string_sources(is) ? string_sources(is) : AT_OPERAND;
}

bool instrument(struct context *context, const struct decoded *is) {
    if (is_flush_or_fence(is)) {
        instrument_site(is);
        return true;
    }
    if (is_non_temporal(is)) {
        EMIT(&hot, PREFIX_GS, CONTEXT_BYTE);
        emit_context_operand(&hot, 0, IN_CONTEXT(non_temporal));
        EMIT(&hot, true);
    }
    bool has_access = is->has_memory || is_string_store(is) || string_sources(is) ||
                      is_masked_move(is) || has_absolute_address(is);
    if (!arena->records_stores || !has_access)
        return false;
    const struct shape *shape = shape_of(context, is);
    uint8_t reads = sources_of(is, shape);
    if (!(shape->traits & WRITES || reads) ||
        (uses_stack_pointer(is) && !(shape->traits & IS_LOCKED)))
        return false;
    instrument_access(is, shape, reads);
    return true;
}
