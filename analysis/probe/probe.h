/* The part of the probe engine that runs inside the traced program. It uses no library, no
 * vector register and no lock, and leaves errno alone. */
#ifndef BENTO_PROBE_H
#define BENTO_PROBE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The System V id of the arena. */
__attribute__((visibility("hidden"))) extern volatile int64_t probe_arena_id;

/* `kind` is a flush's or a fence's event_kind, or PROBE_NON_TEMPORAL. */
void probe_instruction(uint32_t kind, uint64_t address, uint64_t pc, uint64_t sp, uint64_t bp);
void probe_syscall(uint64_t number, const uint64_t arguments[4]);
void probe_after_syscall(void);
void probe_dlopen(const char *name);
void probe_dlclose(void);

#ifdef __cplusplus
}
#endif

#endif
