// NEON, as every 64-bit Arm CPU has it. See simd.h.
#pragma once

#include <arm_neon.h>

namespace nybble {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
constexpr int kTableSize = 8;
constexpr bool kHasFastLookup = true;
using Float = float __attribute__((vector_size(16)));
using Int = int32_t __attribute__((vector_size(16)));
using Unsigned = uint32_t __attribute__((vector_size(16)));

inline Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
inline Float sqrt(Float values) { return vsqrtq_f32(values); }
inline float reduce_add(Float values) { return vaddvq_f32(values); }
inline uint32_t reduce_add(Unsigned values) { return vaddvq_u32(values); }
inline int32_t reduce_max(Int values) { return vmaxvq_s32(values); }
inline bool any(Int bits) { return vmaxvq_u32(Unsigned(bits)); }

inline Int gather(const void* table, Int indices) {
    Int words = {};
    for (int lane = 0; lane < kLanes; ++lane)
        words[lane] = load_as<int32_t>(static_cast<const int32_t*>(table) + indices[lane]);
    return words;
}

inline Float lookup(const void* table, Unsigned indices) {
    const Unsigned bytes = indices % kTableSize * 0x04040404 + 0x03020100;
    return Float(vqtbl2q_u8(load_as<uint8x16x2_t>(table), uint8x16_t(bytes)));
}

inline Float load(const Half* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
inline void store(Half* to, Float values) { store_as(to, vcvt_f16_f32(values)); }

inline Unsigned load_words(const void* from) { return vmovl_u16(load_as<uint16x4_t>(from)); }
inline void store_words(void* to, Unsigned words) { store_as(to, vmovn_u32(words)); }

inline Int load_bytes(const uint8_t* from) {
    return Int(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_as<uint32_t>(from))))));
}
inline Int load_int8(const int8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_as<uint32_t>(from)))));
}
inline void store_bytes(uint8_t* to, Int values) {
    const uint8x16_t bytes = vqtbl1q_u8(uint8x16_t(values), uint8x16_t(Unsigned{} + 0x0c080400));
    store_as(to, Unsigned(bytes)[0]);
}
inline void store_clamped_bytes(uint8_t* to, const Int (&values)[4]) {
    const int16x8_t low = vqmovn_high_s32(vqmovn_s32(values[0]), values[1]);
    const int16x8_t high = vqmovn_high_s32(vqmovn_s32(values[2]), values[3]);
    store_as(to, vqmovun_high_s16(vqmovun_s16(low), high));
}

inline void store_nibbles(uint8_t* to, Int codes) {
    const Int pairs = vpaddq_s32(codes << Int{4, 0, 12, 8}, Int{});
    store_as(to, uint16_t(pairs[0] | pairs[1]));
}

// A register holds one byte of each of the sixteen table values.
class NibbleDecoder {
public:
    explicit NibbleDecoder(const float* table)
        : planes_(vld4q_u8(reinterpret_cast<const uint8_t*>(table))) {}

    void decode(const uint8_t* packed, float scale, Float* out) const {
        const uint8x16_t bytes = vld1q_u8(packed);
        const uint8x16x2_t codes = vzipq_u8(bytes >> 4, bytes & 15);
        for (int half = 0; half < 2; ++half) {
            const auto join = [&](int plane) {
                return vzipq_u8(vqtbl1q_u8(planes_.val[plane], codes.val[half]),
                                vqtbl1q_u8(planes_.val[plane + 1], codes.val[half]));
            };
            const uint8x16x2_t low = join(0), high = join(2);
            for (int part = 0; part < 2; ++part) {
                const uint16x8x2_t words =
                    vzipq_u16(uint16x8_t(low.val[part]), uint16x8_t(high.val[part]));
                *out++ = Float(words.val[0]) * scale;
                *out++ = Float(words.val[1]) * scale;
            }
        }
    }

private:
    uint8x16x4_t planes_;
};

class NibbleDot {
public:
    struct Weights {
        Float steps[kDotRun / kLanes];
    };
    using Activations = Weights;
    static constexpr int kMaxBatch = 3, kMinOutputs = 1;
    static constexpr float kUnit = 1;

    explicit NibbleDot(const float* table) : decoder_(table) {}

    static Activations prepare(const float* x) { return load_as<Activations>(x); }

    template <int kScales> Weights decode(const uint8_t* packed, const float* scales) const {
        Weights weights;
        for (int at = 0; at < kDotRun; at += kDecodeRun)
            decoder_.decode(packed + at / 2, scales[at * kScales / kDotRun],
                            weights.steps + at / kLanes);
        return weights;
    }

    static Float accumulate(const Weights& weights, const Activations& x, Float sum) {
        Float partial[4] = {};
        for (int s = 0; s < kDotRun / kLanes; ++s)
            partial[s % 4] = fma(weights.steps[s], x.steps[s], partial[s % 4]);
        return sum + ((partial[0] + partial[1]) + (partial[2] + partial[3]));
    }

private:
    NibbleDecoder decoder_;
};

// The product of two int8 fits in 16 bits, but the sum of two products may not.
struct ByteDot {
    using Activation = int8_t;
    using Sum = Unsigned;
    static constexpr int kStep = 16, kWeightOffset = 0;

    static int8x16_t weights(const int8_t* from) { return vld1q_s8(from); }
    static Sum accumulate(int8x16_t weights, const Activation* x, Sum sum) {
        const int8x16_t inputs = vld1q_s8(x);
        const Int low = vpadalq_s16(Int(sum), vmull_s8(vget_low_s8(weights), vget_low_s8(inputs)));
        return Sum(vpadalq_s16(low, vmull_high_s8(weights, inputs)));
    }
};

}  // namespace nybble
