/* Finds the parts of an instruction. What it does to memory is bento's to say: see shape_of. */
#ifndef BENTO_DECODE_H
#define BENTO_DECODE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { LONGEST_INSTRUCTION = 15, PREFIX_FS = 0x64, PREFIX_GS = 0x65 };
enum encoding { LEGACY, VEX, EVEX, XOP };
enum decoding { DECODED, INVALID, TRUNCATED, UNSUPPORTED };

struct decoded {
    uint64_t pc;
    uint8_t bytes[2 * LONGEST_INSTRUCTION + 2];
    uint8_t length, encoding, map, opcode;
    uint8_t extension_at; /* the byte with the B bit, plus one; zero if there is none */
    uint8_t modrm_at;     /* zero if there is none */
    uint8_t mod, reg, rm, sib;
    uint8_t segment, repeat; /* the prefix, or zero */
    bool is_locked, has_short_operand, has_short_address;
    bool w, r, x, b;
    uint8_t vvvv, vector_length, evex_last;
    bool has_memory, is_rip_relative;
    int32_t displacement;
    int64_t immediate; /* the last one, extended by its sign */
};

/* Reads no more than `available` bytes. */
enum decoding decode(struct decoded *to, const uint8_t *code, size_t available);

static inline uint64_t next_pc(const struct decoded *is) { return is->pc + is->length; }

static inline bool is_legacy(const struct decoded *is, int map, int opcode) {
    return is->encoding == LEGACY && is->map == map && is->opcode == opcode;
}

#endif
