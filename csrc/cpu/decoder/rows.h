// What is done to one token's values between the products, all in float32.
#pragma once

#include "cpu/products.h"
#include "nybble_decoder.h"

namespace nybble {

inline Float load(const int8_t* from) { return __builtin_convertvector(load_int8(from), Float); }

// The first `count` lanes, and zeros.
template <class T> NYBBLE_INLINE Float load(const T* from, int64_t count) {
    if (count == kLanes) return load(from);
    T padded[kLanes] = {};
    std::memcpy(padded, from, count * sizeof(T));
    return load(padded);
}

template <class T> NYBBLE_INLINE void store(T* to, Float values, int64_t count) {
    if (count == kLanes) return store(to, values);
    T padded[kLanes];
    store(padded, values);
    std::memcpy(to, padded, count * sizeof(T));
}

// Calls body(index, lanes) for each vector of `count` values.
template <class Body> NYBBLE_INLINE void each_vector(int64_t count, const Body& body) {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) body(i, std::integral_constant<int64_t, kLanes>{});
    if (i < count) body(i, count - i);
}

// The sums of so many rows, each of so many vectors, fit the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8, kTileWidth = kTileVectors * kLanes;

inline void read_floats(NybbleFloats from, int64_t first, int64_t count, float* to) {
    with_dtype(from.dtype, [&](auto type) {
        to_floats(static_cast<const decltype(type)*>(from.values) + first, count, to);
    });
}

inline void write_floats(const float* from, int64_t count, void* to, NybbleDtype dtype,
                         int64_t first) {
    with_dtype(dtype, [&](auto type) {
        auto* place = static_cast<decltype(type)*>(to) + first;
        each_vector(count, [&](int64_t i, auto n) { store(place + i, load(from + i, n), n); });
    });
}

// Results that would soon be subnormal are 0, since those are slow.
NYBBLE_INLINE Float exp(Float x) {
    const Float held = min_of(broadcast(88), max_of(broadcast(-61), x));
    const Float shifted = fma(held, broadcast(1.44269504f), broadcast(kRounder));
    const Float power = shifted - kRounder;
    const Float rest =
        fma(power, broadcast(2.12194440e-4f), fma(power, broadcast(-0.693359375f), held));
    Float series = broadcast(1.0f / 720);
    for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = fma(series, rest, broadcast(term));
    return x < -60 ? Float{} : series * Float((Unsigned(shifted) + 127) << 23);
}

struct Norming {
    float eps, offset;

    // Without a weight, nothing changes. `out` may be `x`.
    void operator()(const float* x, int64_t size, NybbleFloats weight, float* out) const {
        if (!weight.values) return void(std::memmove(out, x, size * sizeof(float)));
        Float squares = {};
        each_vector(size, [&](int64_t i, auto n) {
            const Float values = load(x + i, n);
            squares = fma(values, values, squares);
        });
        const float factor = 1 / std::sqrt(reduce_add(squares) / size + eps), added = offset;
        with_dtype(weight.dtype, [=](auto type) {
            const auto* weights = static_cast<const decltype(type)*>(weight.values);
            each_vector(size, [=](int64_t i, auto n) {
                store(out + i, load(x + i, n) * factor * (load(weights + i, n) + added), n);
            });
        });
    }
};

inline void add_scaled(const float* x, float factor, int64_t count, float* total) {
    each_vector(count, [=](int64_t i, auto n) {
        store(total + i, fma(load(x + i, n), broadcast(factor), load(total + i, n)), n);
    });
}

// Both activations are x times the sigmoid of a polynomial in x.
inline void apply_gate(float* gate, const float* up, int64_t count, bool is_gelu) {
    const float linear = is_gelu ? -1.59576912f : -1, cubic = is_gelu ? linear * 0.044715f : 0;
    each_vector(count, [=](int64_t i, auto n) {
        const Float x = load(gate + i, n);
        store(gate + i, x / (1 + exp(x * (cubic * x * x + linear))) * load(up + i, n), n);
    });
}

}  // namespace nybble
