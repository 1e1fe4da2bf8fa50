#include "decode.h"

/* What follows each opcode:
 *   .  nothing               m  ModRM             x  the opcode is invalid
 *   b  one byte              B  ModRM and a byte  r  ModRM that always names registers
 *   z  two or four bytes     Z  ModRM and those   t  ModRM, and for `test` its immediate
 *   v  up to eight bytes     w  two bytes         e  three bytes
 *   d  four bytes            a  an address        p  it is a prefix or an escape */
static const char ONE_BYTE[] = "mmmmbzxxmmmmbzxp"
                               "mmmmbzxxmmmmbzxx"
                               "mmmmbzpxmmmmbzpx"
                               "mmmmbzpxmmmmbzpx"
                               "pppppppppppppppp"
                               "................"
                               "xxpmppppzZbB...."
                               "bbbbbbbbbbbbbbbb"
                               "BZxBmmmmmmmmmmmm"
                               "..........x....."
                               "aaaa....bz......"
                               "bbbbbbbbvvvvvvvv"
                               "BBw.ppBZe.w..bx."
                               "mmmmxxx.mmmmmmmm"
                               "bbbbbbbbddxb...."
                               "p.pp..tt......mm";
static const char AFTER_0F[] = "mmmmx.....x.xm.B"
                               "mmmmmmmmmmmmmmmm"
                               "rrrrxxxxmmmmmmmm"
                               "......x.pxpxxxxx"
                               "mmmmmmmmmmmmmmmm"
                               "mmmmmmmmmmmmmmmm"
                               "mmmmmmmmmmmmmmmm"
                               "BBBBmmm.mmmmmmmm"
                               "dddddddddddddddd"
                               "mmmmmmmmmmmmmmmm"
                               "...mBmmm...mBmmm"
                               "mmmmmmmmmmBmmmmm"
                               "mmBmBBBm........"
                               "mmmmmmmmmmmmmmmm"
                               "mmmmmmmmmmmmmmmm"
                               "mmmmmmmmmmmmmmmm";

enum { REX2 = 0xd5, APX_MAP = 4 };

static size_t read_prefixes(struct decoded *is) {
    size_t at = 0;
    for (; at < LONGEST_INSTRUCTION; at++) {
        uint8_t byte = is->bytes[at];
        if (byte == 0x66)
            is->has_short_operand = true;
        else if (byte == 0x67)
            is->has_short_address = true;
        else if (byte == 0xf0)
            is->is_locked = true;
        else if (byte == 0xf2 || byte == 0xf3)
            is->repeat = byte;
        else if (byte == PREFIX_FS || byte == PREFIX_GS)
            is->segment = byte;
        else if ((byte & 0xe7) != 0x26 && (byte & 0xf0) != 0x40)
            break;
    }
    /* REX counts only as the last prefix. */
    if (at && (is->bytes[at - 1] & 0xf0) == 0x40) {
        uint8_t rex = is->bytes[at - 1];
        is->extension_at = at;
        is->w = rex & 8, is->r = rex & 4, is->x = rex & 2, is->b = rex & 1;
    }
    return at;
}

/* Returns where the opcode is. */
static size_t read_vector_prefix(struct decoded *is, size_t at) {
    const uint8_t *bytes = &is->bytes[at];
    bool is_short = *bytes == 0xc5;
    uint8_t last = bytes[is_short ? 1 : 2];
    is->encoding = *bytes == 0x62 ? EVEX : *bytes == 0x8f ? XOP : VEX;
    is->map = is_short ? 1 : bytes[1] & (is->encoding == EVEX ? 7 : 31);
    is->r = !(bytes[1] & 0x80);
    is->x = !is_short && !(bytes[1] & 0x40);
    is->b = !is_short && !(bytes[1] & 0x20);
    is->w = !is_short && last & 0x80;
    is->extension_at = is_short ? 0 : at + 2;
    is->vvvv = ~last >> 3 & 15;
    is->has_short_operand = (last & 3) == 1;
    is->repeat = (last & 3) == 2 ? 0xf3 : (last & 3) == 3 ? 0xf2 : 0;
    is->evex_last = is->encoding == EVEX ? bytes[3] : 0;
    is->vector_length = is->encoding == EVEX ? bytes[3] >> 5 & 3 : last >> 2 & 1;
    return at + (is->encoding == EVEX ? 4 : is_short ? 2 : 3);
}

static size_t read_escapes(struct decoded *is, size_t at) {
    uint8_t first = is->bytes[at], second = is->bytes[at + 1];
    if (first == 0xc4 || first == 0xc5 || first == 0x62 || (first == 0x8f && (second & 31) >= 8))
        return read_vector_prefix(is, at);
    if (first != 0x0f)
        return at;
    is->map = second == 0x38 ? 2 : second == 0x3a ? 3 : 1;
    return at + (is->map == 1 ? 1 : 2);
}

static char layout_of(const struct decoded *is) {
    if (is->encoding == XOP)
        return is->map == 8 ? 'B' : is->map == 10 ? 'Z' : 'm';
    if (is->map > 1 || (!is->map && is->encoding != LEGACY))
        return is->map == 3 ? 'B' : 'm';
    char layout = (is->map ? AFTER_0F : ONE_BYTE)[is->opcode];
    return is->encoding == LEGACY || layout == 'B' || is->opcode == 0x77 ? layout : 'm';
}

static int64_t read_signed(const uint8_t *bytes, size_t size) {
    uint64_t value = 0;
    for (size_t i = 0; i < size; i++)
        value = value >> 8 | (uint64_t)bytes[i] << 56;
    return size ? (int64_t)value >> (64 - 8 * size) : 0;
}

static size_t read_modrm(struct decoded *is, size_t at, bool names_registers) {
    uint8_t modrm = is->bytes[is->modrm_at = at++];
    is->mod = modrm >> 6, is->reg = modrm >> 3 & 7, is->rm = modrm & 7;
    is->has_memory = is->mod != 3 && !names_registers;
    if (!is->has_memory)
        return at;
    if (is->rm == 4)
        is->sib = is->bytes[at++];
    is->is_rip_relative = is->mod == 0 && is->rm == 5;
    bool has_no_base = is->mod == 0 && is->rm == 4 && (is->sib & 7) == 5;
    size_t size = is->mod == 1 ? 1 : is->mod == 2 || is->is_rip_relative || has_no_base ? 4 : 0;
    is->displacement = read_signed(&is->bytes[at], size);
    return at + size;
}

static size_t immediate_size(const struct decoded *is, char layout) {
    size_t full = is->has_short_operand && !is->w ? 2 : 4;
    if (is_legacy(is, 1, 0x78)) /* extrq and insertq */
        return is->has_short_operand || is->repeat ? 2 : 0;
    switch (layout) {
    case 'b':
    case 'B':
        return 1;
    case 'w':
        return 2;
    case 'e':
        return 3;
    case 'd':
        return 4;
    case 'z':
    case 'Z':
        return full;
    case 'v':
        return is->w ? 8 : full;
    case 'a':
        return is->has_short_address ? 4 : 8;
    case 't':
        return is->reg > 1 ? 0 : is->opcode & 1 ? full : 1;
    }
    return 0;
}

enum decoding decode(struct decoded *is, const uint8_t *code, size_t available) {
    *is = (struct decoded){.pc = (uint64_t)code};
    for (size_t i = 0; i < available && i < LONGEST_INSTRUCTION; i++)
        is->bytes[i] = code[i];
    size_t at = read_escapes(is, read_prefixes(is));
    is->opcode = is->bytes[at++];
    char layout = layout_of(is);
    if (layout == 'm' || layout == 'B' || layout == 'Z' || layout == 't' || layout == 'r')
        at = read_modrm(is, at, layout == 'r');
    size_t size = immediate_size(is, layout);
    is->immediate = read_signed(&is->bytes[at], size);
    is->length = at + size;
    if (is->length > available && available < LONGEST_INSTRUCTION)
        return TRUNCATED;
    if (is_legacy(is, 0, REX2) || (is->encoding == EVEX && is->map == APX_MAP))
        return UNSUPPORTED;
    return layout == 'x' || layout == 'p' || is->length > LONGEST_INSTRUCTION ? INVALID : DECODED;
}
