#include "cpu/runtime.h"

#ifdef NYBBLE_HAS_AMX_BUILD
#include "cpu/amx.h"
#endif

int nybble_abi_version() { return NYBBLE_ABI_VERSION; }

const char* nybble_last_error() { return nybble::last_error().c_str(); }

const char* nybble_best_isa() {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        if (!__builtin_cpu_supports("avx512vnni")) return "avx512bw";
#ifdef NYBBLE_HAS_BF16_BUILD
        if (!__builtin_cpu_supports("avx512bf16")) return "avx512";
#ifdef NYBBLE_HAS_AMX_BUILD
        if (nybble::amx::is_granted()) return "amx";
#endif
        // On Intel's cores, bfloat16 pairs in vectors multiply more slowly than float32.
        if (__builtin_cpu_is("amd")) return "avx512bf16";
#endif
        return "avx512";
    }
    // Every CPU with both of these has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#elif defined(__aarch64__) && defined(__AARCH64EL__)
    return "neon";
#endif
    return "portable";
}
