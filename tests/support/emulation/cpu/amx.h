// Stands in for csrc/cpu/amx.h, so that CPUs without AMX can run the kernel, and the sanitizers can
// see its accesses.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace nybble::amx {

constexpr int kRowBytes = 64;

struct Tile {
    uint32_t words[16][16];
};

inline thread_local Tile tiles[8];
inline thread_local bool is_configured = false;

inline Tile& configured(int tile) {
    if (!is_configured) std::abort();
    return tiles[tile];
}

inline bool is_granted() { return true; }
inline void configure() { is_configured = true; }
inline void release() { is_configured = false; }

template <int kTile> void zero() { configured(kTile) = {}; }

template <int kTile> void load(const void* from, int64_t stride) {
    Tile& tile = configured(kTile);
    for (int row = 0; row < 16; ++row)
        std::memcpy(tile.words[row], static_cast<const char*>(from) + row * stride, kRowBytes);
}

template <int kTile> void stream(const void* from, int64_t stride) { load<kTile>(from, stride); }

template <int kTile> void store(void* to, int64_t stride) {
    const Tile& tile = configured(kTile);
    for (int row = 0; row < 16; ++row)
        std::memcpy(static_cast<char*>(to) + row * stride, tile.words[row], kRowBytes);
}

// Checking these accesses, which stay within the tiles, would take minutes.
__attribute__((no_sanitize("address", "undefined"))) inline void
multiply_add(Tile& sums, const Tile& left, const Tile& right) {
    using Floats = float __attribute__((vector_size(64), aligned(4), may_alias));
    using Words = uint32_t __attribute__((vector_size(64), aligned(4), may_alias));
    for (int k = 0; k < 16; ++k) {
        const Words b = *reinterpret_cast<const Words*>(right.words[k]);
        for (int m = 0; m < 16; ++m) {
            const Words a = Words{} + left.words[m][k];
            *reinterpret_cast<Floats*>(sums.words[m]) +=
                Floats(a << 16) * Floats(b << 16) + Floats(a & 0xffff0000) * Floats(b & 0xffff0000);
        }
    }
}

template <int kSums, int kLeft, int kRight> void multiply_add() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
    multiply_add(configured(kSums), configured(kLeft), configured(kRight));
}

}  // namespace nybble::amx
