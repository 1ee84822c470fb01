// 16-bit floats by bit operations, so that no compiler extension is needed.
#pragma once

#include <cstdint>
#include <cstring>

namespace nybble {

struct Half {
    uint16_t bits;
};
struct BFloat16 {
    uint16_t bits;
};

template <class To, class From> inline To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

constexpr int32_t kMagnitudeBits = 0x7fffffff;
constexpr int32_t kInfinityBits = 0x7f800000;

// Integers that order as the floats do, with -0 below +0.
inline int32_t ordered_bits(float value) {
    const int32_t bits = bit_cast<int32_t>(value);
    return bits ^ (bits >> 31 & kMagnitudeBits);
}

inline float from_ordered_bits(int32_t key) {
    return bit_cast<float>(key ^ (key >> 31 & kMagnitudeBits));
}

inline float to_float(float value) { return value; }

inline float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

inline float to_float(Half value) {
    const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16;
    const uint32_t magnitude = value.bits & 0x7fffu;
    uint32_t bits = (magnitude << 13) + ((127 - 15) << 23);
    if (magnitude >= 0x7c00) bits |= kInfinityBits;
    if (magnitude < 0x400) bits = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
    return bit_cast<float>(sign | bits);
}

// Rounds to nearest, ties to even.
template <class T> inline T from_float(float value);

template <> inline float from_float<float>(float value) { return value; }

template <> inline BFloat16 from_float<BFloat16>(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    if (value != value) return {0x7fc0};
    return {uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

template <> inline Half from_float<Half>(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const uint32_t sign = bits >> 16 & 0x8000;
    const float magnitude = bit_cast<float>(bits & kMagnitudeBits);
    if (!(magnitude < 65520.0f)) return {uint16_t(sign | (value != value ? 0x7e00 : 0x7c00))};
    // Next to 0.5, float32 has the spacing of half's subnormals, so the addition rounds for us.
    if (magnitude < 0x1p-14f)
        return {uint16_t(sign | (bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff))};
    const uint32_t rebiased = (bits & kMagnitudeBits) - ((127 - 15) << 23);
    return {uint16_t(sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13)};
}

}  // namespace nybble
