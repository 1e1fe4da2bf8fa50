/* Copies a block of the program's code, with its branches aimed at other copies. */
#include "cache.h"

enum { MAX_INSTRUCTIONS = 64 };

enum flow {
    FLOW_NEXT,
    FLOW_NOTHING,
    FLOW_BRANCH,
    FLOW_COUNTED_BRANCH, /* loop and jrcxz, which have only a short form */
    FLOW_SYSTEM_CALL,
    /* These end a block. */
    FLOW_JUMP,
    FLOW_CALL,
    FLOW_RETURN,
    FLOW_INDIRECT_JUMP,
    FLOW_INDIRECT_CALL,
    FLOW_TRANSACTION,
    FLOW_FAR,
    FLOW_USES_GS,
};

static enum flow flow_after_0f(const struct decoded *is) {
    uint8_t opcode = is->opcode;
    bool is_gs_base = opcode == 0xae && is->repeat && is->mod == 3 && (is->reg | 2) == 3;
    if (is_gs_base || opcode == 0xa9 || opcode == 0xb5)
        return FLOW_USES_GS;
    return (opcode & 0xf0) == 0x80 ? FLOW_BRANCH
           : opcode == 0x05        ? FLOW_SYSTEM_CALL
           : opcode == 0x34        ? FLOW_FAR
           : opcode == 0x1f        ? FLOW_NOTHING
                                   : FLOW_NEXT;
}

static enum flow flow_of(const struct decoded *is) {
    if (is->segment == PREFIX_GS && !is_legacy(is, 1, 0x1f))
        return FLOW_USES_GS;
    if (is->encoding != LEGACY || is->map > 1)
        return FLOW_NEXT;
    if (is->map)
        return flow_after_0f(is);
    switch (is->opcode) {
    case 0x70 ... 0x7f:
        return FLOW_BRANCH;
    case 0xe0 ... 0xe3:
        return FLOW_COUNTED_BRANCH;
    case 0xe9:
    case 0xeb:
        return FLOW_JUMP;
    case 0xe8:
        return FLOW_CALL;
    case 0xc2:
    case 0xc3:
        return FLOW_RETURN;
    case 0xca:
    case 0xcb:
    case 0xcf:
        return FLOW_FAR;
    case 0xcd:
        return (uint8_t)is->immediate == 0x80 ? FLOW_FAR : FLOW_NEXT;
    case 0xc7:
        return is->mod == 3 && is->reg == 7 ? FLOW_TRANSACTION : FLOW_NEXT;
    case 0x8e:
        return is->reg == 5 ? FLOW_USES_GS : FLOW_NEXT;
    case 0xff:
        return is->reg == 2                   ? FLOW_INDIRECT_CALL
               : is->reg == 4                 ? FLOW_INDIRECT_JUMP
               : is->reg == 3 || is->reg == 5 ? FLOW_FAR
                                              : FLOW_NEXT;
    }
    return FLOW_NEXT;
}

bool goes_straight_on(const struct decoded *is) { return flow_of(is) <= FLOW_NOTHING; }

bool is_direct_branch(const struct decoded *is, int *condition) {
    *condition = flow_of(is) == FLOW_BRANCH ? is->opcode & 15 : ALWAYS;
    return flow_of(is) == FLOW_BRANCH || flow_of(is) == FLOW_JUMP;
}

void emit_refusal(const char *cause) {
    EMIT(&hot, JUMP);
    emit_exit(&hot, 0, EXIT_REFUSED, (void *)cause);
}

/* The program's own return address, so that its stack is as it would be. */
static void emit_push_return(const struct decoded *is, int borrowed) {
    uint64_t address = next_pc(is);
    cold.next += -(uint64_t)cold.next % sizeof address;
    emit(&cold, &address, sizeof address);
    emit_mark(&hot, is->pc, MARK_FAULTS, borrowed);
    EMIT(&hot, 0xff);
    emit_branch(&hot, 0x35, cold.next - sizeof address); /* push [rip+distance] */
}

/* For the target in rcx, which has been saved. */
static void emit_lookup(void) {
    emit_save(&hot, RAX);
    EMIT(&hot, 0x0f, 0xb7, 0xc1, 0xff, 0x24, 0xc5); /* movzx eax, cx; jmp [rax*8+table] */
    emit_32(&hot, (uint64_t)lookup_table);
}

static void emit_return(const struct decoded *is) {
    emit_save(&hot, RCX);
    emit_mark(&hot, is->pc, MARK_FAULTS, RCX);
    EMIT(&hot, 0x58 | RCX); /* pop */
    if (is->immediate) {
        EMIT(&hot, 0x48, LEA, 0xa4, 0x24); /* lea rsp, [rsp+bytes] */
        emit_32(&hot, (uint16_t)is->immediate);
    }
    emit_lookup();
}

static void emit_counted_branch(const struct decoded *is, uint64_t target) {
    if (is->has_short_address)
        EMIT(&hot, 0x67);
    EMIT(&hot, is->opcode, 2, 0xeb, 0);
    uint8_t *taken = hot.next;
    emit_goto(&hot, ALWAYS, target);
    taken[-1] = hot.next - taken;
}

static void emit_system_call(const struct decoded *is) {
    struct point *point = allocate(sizeof *point);
    point->pc = is->pc;
    EMIT(&hot, JUMP);
    emit_exit(&hot, next_pc(is), EXIT_SYSTEM_CALL, point);
}

static void emit_control(const struct decoded *is, enum flow flow) {
    uint64_t target = next_pc(is) + is->immediate;
    switch (flow) {
    case FLOW_NEXT:
    case FLOW_NOTHING:
        return;
    case FLOW_BRANCH:
        return emit_goto(&hot, is->opcode & 15, target);
    case FLOW_COUNTED_BRANCH:
        return emit_counted_branch(is, target);
    case FLOW_SYSTEM_CALL:
        return emit_system_call(is);
    case FLOW_TRANSACTION: /* it aborts at once, as any may */
        emit_constant(&hot, RAX, 0);
        return emit_goto(&hot, ALWAYS, target);
    case FLOW_CALL:
        emit_push_return(is, NO_REGISTER);
        return emit_goto(&hot, ALWAYS, target);
    case FLOW_JUMP:
        return emit_goto(&hot, ALWAYS, target);
    case FLOW_RETURN:
        return emit_return(is);
    case FLOW_INDIRECT_JUMP:
    case FLOW_INDIRECT_CALL:
        emit_save(&hot, RCX);
        emit_operand(&hot, LOAD, is, 1);
        if (flow == FLOW_INDIRECT_CALL)
            emit_push_return(is, RCX);
        return emit_lookup();
    case FLOW_FAR:
        return emit_refusal("the program makes a far jump or a 32-bit system call");
    case FLOW_USES_GS:
        return emit_refusal("the program uses the gs register");
    }
}

/* Code that can change with no system call is compared, each time, with what was translated. */
static void emit_comparison(struct block *block, const struct decoded *all, size_t count) {
    uint8_t *changed = cold.next;
    emit_restore(&cold, RAX);
    emit_restore(&cold, RCX);
    EMIT(&cold, JUMP);
    emit_exit(&cold, block->pc, EXIT_CHANGED, block);
    emit_save(&hot, RAX);
    emit_save(&hot, RCX);
    uint64_t end = next_pc(&all[count - 1]);
    for (uint64_t at = block->pc, size; at < end; at += size) {
        uint64_t expected = 0, left = end - at;
        /* Aligned, since the program may check alignment. */
        for (size = 8; size > left || at % size;)
            size /= 2;
        for (uint64_t byte = 0; byte < size; byte++) {
            while (at + byte >= next_pc(all))
                all++;
            expected |= (uint64_t)all->bytes[at + byte - all->pc] << 8 * byte;
        }
        emit_constant(&hot, RAX, at);
        if (size >= 4)
            EMIT(&hot, size == 8 ? 0x48 : 0x40, LOAD, 0x00); /* mov rax or eax, [rax] */
        else
            EMIT(&hot, 0x0f, size == 2 ? 0xb7 : 0xb6, 0x00); /* movzx */
        emit_constant(&hot, RCX, -expected);
        EMIT(&hot, 0x48, LEA, 0x0c, 0x01, JRCXZ, 5); /* lea rcx, [rcx+rax] */
        emit_branch(&hot, JUMP, changed);
    }
    emit_restore(&hot, RAX);
    emit_restore(&hot, RCX);
}

enum decoding decode_at(struct decoded *is, uint64_t pc) {
    struct region *region = region_at(pc);
    if (!region || !(region->protection & PROT_EXEC))
        return TRUNCATED;
    /* The next page is read only if need be, since it may lie past the end of a file. */
    enum decoding result = decode(is, (const uint8_t *)pc, PAGE_BYTES - pc % PAGE_BYTES);
    region = result == TRUNCATED ? region_at((pc | (PAGE_BYTES - 1)) + 1) : NULL;
    if (!region || !(region->protection & PROT_EXEC))
        return result;
    region->is_translated = true;
    return decode(is, (const uint8_t *)pc, LONGEST_INSTRUCTION);
}

bool translate(struct context *context, struct block *block, const struct region *region) {
    static struct decoded all[MAX_INSTRUCTIONS];
    bool may_change = region->is_shared || region->protection & PROT_WRITE;
    enum flow last_flow = may_change ? FLOW_BRANCH : FLOW_SYSTEM_CALL;
    enum decoding result = DECODED;
    size_t count = 0;
    uint64_t pc = block->pc;
    while (count < MAX_INSTRUCTIONS && pc / PAGE_BYTES == block->pc / PAGE_BYTES &&
           (result = decode_at(&all[count], pc)) == DECODED) {
        pc = next_pc(&all[count]);
        if (flow_of(&all[count++]) >= last_flow)
            break;
    }
    if (!count && result == TRUNCATED)
        return false;

    emit_mark(&hot, block->pc, MARK_WHOLE, NO_REGISTER);
    if (may_change)
        emit_comparison(block, all, count ? count : 1);
    if (!count && result == UNSUPPORTED) {
        emit_refusal("the program uses APX instructions");
    } else if (!count) {
        emit_mark(&hot, pc, MARK_WHOLE, NO_REGISTER);
        EMIT(&hot, 0x0f, 0x0b); /* ud2 */
    }
    for (const struct decoded *is = all; is < all + count; is++) {
        enum flow flow = flow_of(is);
        emit_mark(&hot, is->pc, MARK_WHOLE, NO_REGISTER);
        if (flow == FLOW_NEXT && translate_sequence(is))
            return true;
        if (flow == FLOW_NEXT && !instrument(context, is))
            emit_copy(&hot, is, MARK_WHOLE);
        emit_control(is, flow);
    }
    if (count && flow_of(&all[count - 1]) < FLOW_JUMP) {
        emit_mark(&hot, pc, MARK_WHOLE, NO_REGISTER);
        emit_goto(&hot, ALWAYS, pc);
    }
    return true;
}
