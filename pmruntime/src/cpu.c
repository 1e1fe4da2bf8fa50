#include "cpu.h"

#include <cpuid.h>
#include <stdlib.h>
#include <string.h>

/* Every x86-64 processor has these, so a call made before start-up is still right. */
pmr_cpu pmri_cpu = {PMR_CLFLUSH, PMR_SSE2, true};
static pmr_status environment_status;

static bool has_flush(pmr_flush_kind flush) {
    unsigned eax, features, ecx, edx;
    if (flush == PMR_CLFLUSH)
        return true;
    if (IS_LEGACY || !__get_cpuid_count(7, 0, &eax, &features, &ecx, &edx))
        return false;
    return (flush == PMR_CLFLUSHOPT && (features & bit_CLFLUSHOPT)) ||
           (flush == PMR_CLWB && (features & bit_CLWB));
}

static bool has_simd(pmr_simd_kind simd) {
    return simd == PMR_SSE2 || (simd == PMR_AVX2 && __builtin_cpu_supports("avx2")) ||
           (simd == PMR_AVX512 && __builtin_cpu_supports("avx512f"));
}

/* The index of the variable's value in `names`: `unset` if it has none, -1 if it is unknown. */
static int choice(const char *variable, const char *const names[], int unset) {
    const char *value = secure_getenv(variable);
    if (!value || !*value)
        return unset;
    for (int index = 0; names[index]; index++)
        if (strcmp(value, names[index]) == 0)
            return index;
    return -1;
}

/* The priority puts this before the program's own constructors, which may open a pool. */
__attribute__((constructor(101))) static void choose_instructions(void) {
    static const char *const flushes[] = {"clflush", "clflushopt", "clwb", NULL};
    static const char *const simds[] = {"sse2", "avx2", "avx512", NULL};
    static const char *const switches[] = {"0", "1", NULL};

    __builtin_cpu_init();
    for (pmri_cpu.flush = PMR_CLWB; !has_flush(pmri_cpu.flush);)
        pmri_cpu.flush--;
    for (pmri_cpu.simd = PMR_AVX512; !has_simd(pmri_cpu.simd);)
        pmri_cpu.simd--;

    int stream = choice("PMR_STREAM", switches, 1);
    pmr_cpu forced = {choice("PMR_FLUSH", flushes, pmri_cpu.flush),
                      choice("PMR_SIMD", simds, pmri_cpu.simd), stream == 1};
    environment_status = stream < 0 ? PMR_ERR_UNSUPPORTED : pmr_cpu_set(&forced);
}

pmr_status pmr_cpu_get(pmr_cpu *cpu) {
    if (!cpu)
        return PMR_ERR_ARGUMENT;
    *cpu = pmri_cpu;
    return environment_status;
}

pmr_status pmr_cpu_set(const pmr_cpu *cpu) {
    if (!cpu)
        return PMR_ERR_ARGUMENT;
    if (!has_flush(cpu->flush) || !has_simd(cpu->simd))
        return PMR_ERR_UNSUPPORTED;
    pmri_cpu = *cpu;
    environment_status = PMR_OK;
    return PMR_OK;
}
