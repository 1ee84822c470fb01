// Decoding and encoding a block of optimizer state. See math/dynamic_map.h and math/nibble_state.h.
#pragma once

#include "cpu/simd.h"
#include "math/dynamic_map.h"
#include "math/nibble_state.h"
#include "math/rules.h"

namespace nybble {

// Eight floats, as `lookup` takes them.
struct EightFloats {
    alignas(sizeof(Float)) float entries[kTableSize] = {};

    template <class At> constexpr explicit EightFloats(const At& at) {
        for (int i = 0; i < kTableSize; ++i) entries[i] = at(i % 8);
    }

    Float operator[](Unsigned indices) const { return lookup(entries, indices); }
};

template <bool kSigned> NYBBLE_INLINE Float decode_state(const uint8_t* codes) {
    static constexpr EightFloats slopes([](int i) { return DecadeLines<kSigned>().slopes[i]; });
    static constexpr EightFloats drops([](int i) { return DecadeLines<kSigned>().drops[i]; });
    return dynamic_entry<kSigned>(__builtin_convertvector(load_bytes(codes), Float),
                                  [](Unsigned i) { return Line<Float>{slopes[i], drops[i]}; });
}

template <bool kSigned> void decode_block(const uint8_t* codes, float scale, float* values) {
#pragma GCC unroll 4
    for (int i = 0; i < kStateBlocksize; i += kLanes)
        store(values + i, decode_state<kSigned>(codes + i) * scale);
}

// Of a normal float in (0, 1]. GCC before 11 cannot cast bits while it compiles.
constexpr uint32_t constant_bits(float value) {
    uint32_t exponent = 127;
    for (; value < 1; value *= 2) --exponent;
    return exponent << 23 | uint32_t((value - 1) * (1 << 23));
}

// Looks up a magnitude's decade, which takes half the work of trying every decade's line.
//
// A magnitude's depth is 0 if it is nearest to the entry 1, then 1 to 7 for the decades from the
// top down, and 8 if it is nearest to 0. A decade's line maps it onto [kUnit, 2 * kUnit), and
// dropping `depth` bits of that position leaves the cell.
template <bool kSigned> class DecadeSearch {
public:
    static constexpr float kFirstEntry = decade_top(0) * (0.1 + 0.45 / decade_cells(kSigned, 0));

    constexpr DecadeSearch() : slopes_(slope_at) {
        // A group without a border of its own takes that of the group above.
        for (int below = 1; below >= 0; --below) {
            for (uint32_t depth = 0; depth < 8; ++depth) {
                const uint32_t border = constant_bits(border_below(depth));
                borders_[(group_of(border) - below) % kTableSize] =
                    border + ((depth + 1) << kDepthShift);
            }
        }
    }

    // For the bits of magnitudes up to 1. Those below `least`, which is 1e-7 or more, count as it.
    NYBBLE_INLINE Int cell_of(Int bits, float least) const {
        const Unsigned size = Unsigned(max(bits, Int(broadcast(least))));
        // A size above its border borrows from the depth.
        const Unsigned depth = (Unsigned(lookup(borders_, group_of(size))) - size) >> kDepthShift;
        const Float position = fma(Float(size), slopes_[depth], broadcast(kOffset));
        return min(Lanes<Float>::truncate(position), Int{} + (2 * kUnit - 1)) >> Int(depth);
    }

private:
    static constexpr int kUnit = decade_cells(kSigned, kDecades), kDepthShift = 27;
    static constexpr float kOffset = kUnit * 8.0 / 9;

    // Groups of 2 or 3.2 binades. None holds two borders, and the table has room for all.
    template <class Bits> static constexpr Bits group_of(Bits bits) {
        return kTableSize >= 16 ? bits >> 24 : (bits + (bits >> 2)) >> 25;
    }

    // Halfway between the last entry of the next depth and the first of this one.
    static constexpr float border_below(int depth) {
        if (depth == 0) return 1 - 0.45 / kUnit;
        if (depth == kDecades) return kFirstEntry / 2;
        const int decade = kDecades - depth;
        return decade_top(decade) * (0.1 + 0.18 / decade_cells(kSigned, decade));
    }

    static constexpr float slope_at(int depth) {
        return depth ? kUnit / (0.9 * decade_top(kDecades - depth)) : kUnit + 0.5 - kOffset;
    }

    EightFloats slopes_;
    alignas(sizeof(Float)) uint32_t borders_[kTableSize] = {};
};

// As dynamic_code, except that the code 0 may come out as -1.
template <bool kSigned, bool kSquare> NYBBLE_INLINE Int state_code(Float value) {
    static constexpr DecadeSearch<kSigned> search;
    constexpr int kZero = zero_code(kSigned);
    if constexpr (!kHasFastLookup) {
        return dynamic_code<kSigned, kSquare>(value);
    } else if constexpr (kSquare) {
        const Int cell = search.cell_of(Int(value), search.kFirstEntry);
        return Int(value) > 0 ? cell + (kSigned ? kZero : -1) : kZero;
    } else {
        const Int cell = search.cell_of(magnitude_bits(value), 1e-7f);
        return Int(value) < 0 ? kZero - cell : kZero + cell;
    }
}

template <bool kSigned, bool kSquare>
void encode_state(const float* values, float reciprocal, uint8_t* codes) {
    for (int i = 0; i < kStateBlocksize; i += 4 * kLanes) {
        Int quartet[4];
#pragma GCC unroll 4
        for (int part = 0; part < 4; ++part)
            quartet[part] =
                state_code<kSigned, kSquare>(load(values + i + part * kLanes) * reciprocal);
        store_clamped_bytes(codes + i, quartet);
    }
}

template <bool kSquare> void decode_nibbles(const uint8_t* pairs, float scale, float* values) {
    static const NibbleDecoder decoder = [] {
        float entries[16];
        for (int code = 0; code < 16; ++code) entries[code] = nibble_entry(code, kSquare);
        return NibbleDecoder(entries);
    }();
    for (int i = 0; i < kStateBlocksize; i += kDecodeRun) {
        Float run[kDecodeRun / kLanes];
        decoder.decode(pairs + i / 2, scale, run);
        for (int part = 0; part < kDecodeRun / kLanes; ++part)
            store(values + i + part * kLanes, run[part]);
    }
}

template <bool kSquare>
void encode_nibbles(const float* values, float reciprocal, const Unsigned* hashes, uint32_t mixer,
                    uint8_t* pairs) {
    for (int i = 0; i < kStateBlocksize; i += kLanes) {
        const Unsigned draws = hashes[i / kLanes] * mixer;
        store_nibbles(pairs + i / 2, nibble_code<kSquare>(load(values + i) * reciprocal, draws));
    }
}

}  // namespace nybble
