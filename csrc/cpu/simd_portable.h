// Any CPU: the compiler maps these four-lane vectors to what the target has. See simd.h.
#pragma once

namespace nybble {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
constexpr int kTableSize = 8;
constexpr bool kHasFastLookup = false;
using Float = float __attribute__((vector_size(16)));
using Int = int32_t __attribute__((vector_size(16)));
using Unsigned = uint32_t __attribute__((vector_size(16)));

inline Float fma(Float a, Float b, Float c) { return a * b + c; }
inline Float sqrt(Float v) {
    return Float{std::sqrt(v[0]), std::sqrt(v[1]), std::sqrt(v[2]), std::sqrt(v[3])};
}
inline float reduce_add(Float v) { return (v[0] + v[2]) + (v[1] + v[3]); }
inline uint32_t reduce_add(Unsigned v) { return v[0] + v[1] + v[2] + v[3]; }
inline int32_t reduce_max(Int v) { return std::max({v[0], v[1], v[2], v[3]}); }
inline bool any(Int v) { return v[0] | v[1] | v[2] | v[3]; }

inline Int gather(const void* table, Int indices) {
    const auto at = [&](int lane) {
        return load_as<int32_t>(static_cast<const char*>(table) + 4 * int64_t{indices[lane]});
    };
    return Int{at(0), at(1), at(2), at(3)};
}

inline Float lookup(const void* table, Unsigned indices) {
    return Float(gather(table, Int(indices % kTableSize)));
}

inline Float load(const Half* from) {
    return Float{to_float(from[0]), to_float(from[1]), to_float(from[2]), to_float(from[3])};
}
inline void store(Half* to, Float values) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = from_float<Half>(values[lane]);
}

using Words = uint16_t __attribute__((vector_size(8)));
inline Unsigned load_words(const void* from) {
    return __builtin_convertvector(load_as<Words>(from), Unsigned);
}
inline void store_words(void* to, Unsigned words) {
    store_as(to, __builtin_convertvector(words, Words));
}

inline Int load_bytes(const uint8_t* from) { return Int{from[0], from[1], from[2], from[3]}; }
inline Int load_int8(const int8_t* from) { return Int{from[0], from[1], from[2], from[3]}; }
inline void store_bytes(uint8_t* to, Int values) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = uint8_t(values[lane]);
}
inline void store_clamped_bytes(uint8_t* to, const Int (&values)[4]) {
    for (int part = 0; part < 4; ++part)
        store_bytes(to + part * kLanes, values[part] < 0 ? 0 : values[part]);
}

inline void store_nibbles(uint8_t* to, Int codes) {
    to[0] = uint8_t(codes[0] << 4 | codes[1]);
    to[1] = uint8_t(codes[2] << 4 | codes[3]);
}

// Looks up a whole byte at a time.
class NibbleDecoder {
public:
    explicit NibbleDecoder(const float* table) {
        for (int byte = 0; byte < 256; ++byte) {
            const float pair[2] = {table[byte >> 4], table[byte & 15]};
            pairs_[byte] = load_as<uint64_t>(pair);
        }
    }

    Float four_at(const uint8_t* packed) const {
        using Pairs = uint64_t __attribute__((vector_size(16)));
        return Float(Pairs{pairs_[packed[0]], pairs_[packed[1]]});
    }

    void decode(const uint8_t* packed, float scale, Float* out) const {
        for (int i = 0; i < kDecodeRun / kLanes; ++i) out[i] = four_at(packed + 2 * i) * scale;
    }

private:
    uint64_t pairs_[256];
};

class NibbleDot {
public:
    struct Activations {
        Float steps[kDotRun / kLanes];
    };
    // Too many values for the registers, so they are looked up as they are used.
    struct Weights {
        const uint8_t* packed;
        float scales[2];  // of each half
    };
    static constexpr int kMaxBatch = 3, kMinOutputs = 1;
    static constexpr float kUnit = 1;

    explicit NibbleDot(const float* table) : decoder_(table) {}

    static Activations prepare(const float* x) { return load_as<Activations>(x); }

    template <int kScales> static Weights decode(const uint8_t* packed, const float* scales) {
        return {packed, {scales[0], scales[kScales - 1]}};
    }

    Float accumulate(const Weights& weights, const Activations& x, Float sum) const {
        constexpr int kHalf = kDotRun / kLanes / 2;
        Float halves[2] = {};
        for (int first = 0; first < kHalf; ++first)
            for (int s : {first, first + kHalf})
                halves[s / kHalf] += decoder_.four_at(weights.packed + 2 * s) * x.steps[s];
        return sum + (halves[0] * weights.scales[0] + halves[1] * weights.scales[1]);
    }

private:
    NibbleDecoder decoder_;
};

// The product of two int8 fits in 16 bits.
struct ByteDot {
    using Activation = int16_t;
    using Sum = Unsigned;
    using Shorts = int16_t __attribute__((vector_size(16)));
    static constexpr int kStep = 8, kWeightOffset = 0;

    static Shorts weights(const int8_t* from) {
        using Bytes = int8_t __attribute__((vector_size(8)));
        return __builtin_convertvector(load_as<Bytes>(from), Shorts);
    }
    static Sum accumulate(Shorts weights, const Activation* x, Sum sum) {
        const Unsigned products = Unsigned(weights * load_as<Shorts>(x));
        return sum + Sum(Int(products) >> 16) + Sum(Int(products << 16) >> 16);
    }
};

}  // namespace nybble
