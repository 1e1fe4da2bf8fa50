/* Translated code, and what leads from it back to the program's. All needs the probe's lock. */
#ifndef BENTO_CACHE_H
#define BENTO_CACHE_H

#include "decode.h"
#include "probe.h"

#pragma GCC visibility push(hidden)

enum mark_kind {
    MARK_WHOLE,   /* all registers are the program's, before the instruction: a signal may come */
    MARK_FAULTS,  /* the same but for the borrowed register, and only a fault is delivered here */
    MARK_STORING, /* as MARK_FAULTS, between the calls around a store or a load */
};

struct mark {
    uint64_t pc;
    uint32_t offset; /* in its area */
    uint8_t kind, borrowed;
};

/* Code is only ever added, so a thread may go on in a translation that has been dropped. */
struct area {
    uint8_t *start, *next;
    struct mark *marks;
    size_t mark_count;
};
extern struct area hot, cold;

/* A run of instructions with one entry, which all start in one page. */
struct block {
    uint64_t pc;
    uint8_t *code;
    struct block *next_in_page;
    struct exit *incoming;
};

enum exit_kind { EXIT_BRANCH, EXIT_SYSTEM_CALL, EXIT_CHANGED, EXIT_REFUSED };

struct exit {
    uint64_t pc;   /* where the program goes on */
    uint8_t *jump; /* the distance field of the branch that takes this exit */
    uint8_t *stub;
    struct exit *next_incoming;
    bool is_linked;
    uint8_t kind;
    void *detail; /* a point, a block, or the cause of a refusal */
};

/* cache.c */
extern uint8_t **lookup_table; /* in the low 2 GiB; indexed by the low 16 bits of a target */
/* Aims the branch whose opcode has just been emitted. */
void emit_exit(struct area *area, uint64_t pc, enum exit_kind kind, void *detail);
/* Needs no lock. */
const struct mark *mark_at(uint64_t address);
bool is_in_cache(uint64_t address);

/* translate.c */
/* False if there is no whole instruction at the block's address. */
bool translate(struct context *context, struct block *block, const struct region *region);
enum decoding decode_at(struct decoded *is, uint64_t pc);
bool goes_straight_on(const struct decoded *is);
bool is_direct_branch(const struct decoded *is, int *condition);
void emit_refusal(const char *cause);

/* instrument.c */
/* False, having emitted nothing, if the instruction is of no interest to the trace. */
bool instrument(struct context *context, const struct decoded *is);
bool is_flush_or_fence(const struct decoded *is);

/* rseq.c */
/* If the instruction announces a restartable sequence, translates that and ends the block. */
bool translate_sequence(const struct decoded *is);

/* emit.c */
#define EMIT(area, ...)                                                                            \
    emit(area, (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))
#define IN_CONTEXT(field) offsetof(struct context, field)
enum { JUMP = 0xe9, CALL = 0xe8, LOAD = 0x8b, STORE = 0x89, LEA = 0x8d, JRCXZ = 0xe3 };
void emit(struct area *area, const void *bytes, size_t size);
void emit_32(struct area *area, uint32_t value);
void emit_mark(struct area *area, uint64_t pc, enum mark_kind kind, int borrowed);
void emit_branch(struct area *area, uint8_t opcode, const void *target);
void aim(uint8_t *distance, const void *target);
/* A jump, or with a condition's number a branch, to the program's code at `pc`. */
enum { ALWAYS = -1 };
void emit_goto(struct area *area, int condition, uint64_t pc);
void emit_constant(struct area *area, int reg, uint64_t value);
/* The ModRM byte and what follows it, for gs:[offset]. */
void emit_context_operand(struct area *area, int reg, size_t offset);
void emit_move(struct area *area, uint8_t opcode, int reg, size_t offset_in_context);
void emit_save(struct area *area, int reg);
void emit_restore(struct area *area, int reg);
/* LEA or LOAD, to rcx, of the instruction's ModRM operand. A LOAD gets a mark. */
void emit_operand(struct area *area, uint8_t opcode, const struct decoded *is, int scale);
/* The instruction itself, with a mark of this kind. */
void emit_copy(struct area *area, const struct decoded *is, enum mark_kind kind);
uint64_t rip_target(const struct decoded *is);
/* Whether a copy of the instruction has to borrow a register to reach its operand. */
bool is_out_of_reach(const struct area *area, const struct decoded *is);

#pragma GCC visibility pop

#endif
