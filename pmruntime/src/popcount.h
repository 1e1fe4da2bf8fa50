#pragma once

#include <stddef.h>
#include <stdint.h>

/* The number of set bits. */
uint64_t pmri_count_bits(const char *bytes, size_t length);
