/* Flushes, fences and non-temporal copies. They make data durable only where pmr_pool_is_pm();
 * pmr_pool_persist() works on every pool. */
#ifndef PMRUNTIME_PERSIST_H
#define PMRUNTIME_PERSIST_H

#include <pmruntime/status.h>
#include <stdbool.h>
#include <stddef.h>

#define PMR_LINE 64

#ifdef __cplusplus
extern "C" {
#endif

typedef enum pmr_flush_kind { PMR_CLFLUSH, PMR_CLFLUSHOPT, PMR_CLWB } pmr_flush_kind;
typedef enum pmr_simd_kind { PMR_SSE2, PMR_AVX2, PMR_AVX512 } pmr_simd_kind;

/* The instructions in use. At start-up they are the best that CPUID offers, unless the environment
 * says otherwise: PMR_FLUSH=clflush|clflushopt|clwb, PMR_SIMD=sse2|avx2|avx512, PMR_STREAM=0|1. */
typedef struct pmr_cpu {
    pmr_flush_kind flush;
    pmr_simd_kind simd;
    bool stream; /* copy with non-temporal stores; otherwise store, then flush */
} pmr_cpu;

/* Fills `cpu`. PMR_ERR_UNSUPPORTED if the environment asks for something unknown or absent; pools
 * then refuse to open, too. Thread-safe. */
PMR_API pmr_status pmr_cpu_get(pmr_cpu *cpu);

/* Forces a choice. PMR_ERR_UNSUPPORTED if this CPU, or the legacy flavour, lacks it.
 * Not thread-safe: no other call may be running, and no flush may be waiting for its drain. */
PMR_API pmr_status pmr_cpu_set(const pmr_cpu *cpu);

/* Starts writing back each line that the range touches. Thread-safe. */
PMR_API void pmr_flush(const void *address, size_t length);

/* Orders this thread's flushes and copies before its later stores. Thread-safe. */
PMR_API void pmr_drain(void);

/* pmr_flush(), then pmr_drain(). Thread-safe. */
PMR_API void pmr_persist(const void *address, size_t length);

/* A non-temporal memcpy, of any alignment and length, that is durable after pmr_drain(). It is not
 * failure-atomic. Thread-safe for disjoint destinations. */
PMR_API void pmr_copy(void *destination, const void *source, size_t length);

/* pmr_copy(), then pmr_drain(). Thread-safe for disjoint destinations. */
PMR_API void pmr_copy_persist(void *destination, const void *source, size_t length);

#ifdef __cplusplus
}
#endif

#endif
