/* Failure-Atomic Memory (van Renen et al., section 3.4.3), without its barriers.
 *
 * A block is one word: 31 new bits, the 31 bits before them, and a 2-bit version. Each 4-byte piece
 * of a value has a block, and further blocks hold the pieces' top bits, 28 to a block. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum fam_state { FAM_WHOLE, FAM_TORN, FAM_DAMAGED };

size_t pmri_fam_blocks(size_t value_size);
void pmri_fam_store(uint64_t *blocks, const char *value, size_t value_size);
void pmri_fam_load(const uint64_t *blocks, char *value, size_t value_size);
enum fam_state pmri_fam_state(const uint64_t *blocks, size_t value_size);

/* Undoes the blocks that are a version ahead. Any part of this may be lost and done again. */
void pmri_fam_roll_back(uint64_t *blocks, size_t value_size);
