// Intel's tile registers: eight matrices of 16 rows, each of 64 bytes.
// These are not the compiler's intrinsics, because GCC's do not say what memory they read.
#pragma once

#include <cstdint>

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace nybble::amx {

constexpr int kRowBytes = 64;

// Linux lends the registers only to a process that has asked for them.
inline bool is_granted() {
    constexpr unsigned kTilesAndBFloat16 = 1 << 24 | 1 << 22;
    constexpr long kRequestPermission = 0x1023, kTileData = 18;
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (edx & kTilesAndBFloat16) == kTilesAndBFloat16 &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// For this thread, until `release`.
inline void configure() {
    struct {
        uint8_t palette = 1, unused[15] = {};
        uint16_t row_bytes[16] = {};
        uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < 8; ++tile) shapes.row_bytes[tile] = kRowBytes, shapes.rows[tile] = 16;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
}

inline void release() { asm volatile("tilerelease"); }

template <int kTile> inline void zero() { asm volatile("tilezero %%tmm%c0" ::"i"(kTile)); }

template <int kTile> inline void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// As `load`, for what should not displace other data from the L1 cache.
template <int kTile> inline void stream(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile> inline void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

// sums[m][n] += left[m][k] . right[k][n] over all k, for float32 sums of pairs of bfloat16.
template <int kSums, int kLeft, int kRight> inline void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace nybble::amx
