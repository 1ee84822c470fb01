// Moving several neighbouring values at once, and converting them to and from float32.
#pragma once

#include <type_traits>

#include "sycl/runtime.h"
#include "sycl/unroll.h"

namespace nybble {

template <class T, int N> struct Pack {
    T items[N];

    T& operator[](int index) { return items[index]; }
    const T& operator[](int index) const { return items[index]; }
};

// The widest access that devices have is 16 bytes.
using Quad = uint32_t __attribute__((ext_vector_type(4)));

// The type in which a pack of this size moves. It needs an address that is a multiple of its size.
template <size_t kBytes>
using WordOf = std::conditional_t<
    kBytes <= 2, std::conditional_t<kBytes == 1, uint8_t, uint16_t>,
    std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint64_t, Quad>>>;

template <int N, class T> bool is_aligned(const T* data) {
    return reinterpret_cast<uintptr_t>(data) % sizeof(WordOf<N * sizeof(T)>) == 0;
}

// Access to packs that are known to be aligned and within their buffer.
struct Whole {
    template <int N, class T> static Pack<T, N> load(const T* data, int64_t at, int64_t = 0) {
        using Word = WordOf<N * sizeof(T)>;
        constexpr int kWords = N * sizeof(T) / sizeof(Word);
        Pack<Word, kWords> words;
        unroll<kWords>([&](int i) { words[i] = reinterpret_cast<const Word*>(data + at)[i]; });
        return __builtin_bit_cast(Pack<T, N>, words);
    }

    template <int N, class T>
    static void store(T* data, int64_t at, const Pack<T, N>& pack, int64_t = 0) {
        using Word = WordOf<N * sizeof(T)>;
        constexpr int kWords = N * sizeof(T) / sizeof(Word);
        const auto words = __builtin_bit_cast(Pack<Word, kWords>, pack);
        unroll<kWords>([&](int i) { reinterpret_cast<Word*>(data + at)[i] = words[i]; });
    }

    static constexpr bool holds(int64_t, int64_t) { return true; }
};

// Access to any pack. What lies past `count` reads as zero, and is not written. This is the rare
// path, so it is a loop: the items move through the pack, because registers cannot be indexed.
struct Partial {
    template <int N, class T> static Pack<T, N> load(const T* data, int64_t at, int64_t count) {
        Pack<T, N> pack{};
#pragma nounroll
        for (int i = 0; i < N; ++i) {
            if constexpr (N > 1) unroll<N - 1>([&](int to) { pack[to] = pack[to + 1]; });
            pack[N - 1] = at + i < count ? data[at + i] : T{};
        }
        return pack;
    }

    template <int N, class T>
    static void store(T* data, int64_t at, Pack<T, N> pack, int64_t count) {
#pragma nounroll
        for (int i = 0; i < N; ++i) {
            if (at + i < count) data[at + i] = pack[0];
            if constexpr (N > 1) unroll<N - 1>([&](int to) { pack[to] = pack[to + 1]; });
        }
    }

    static bool holds(int64_t at, int64_t count) { return at < count; }
};

// Calls body(Whole{}) or body(Partial{}).
template <class Body> void with_access(bool whole, const Body& body) {
    if (whole)
        body(Whole{});
    else
        body(Partial{});
}

// Devices convert float16 in hardware. SYCL's bfloat16 is avoided: it crashes the kernel cache.
template <class T> float widen(T value) {
    if constexpr (std::is_same_v<T, Half>)
        return sycl::bit_cast<sycl::half>(value);
    else
        return to_float(value);
}

// E4M3 is the top of a float16 whose exponent is too small by 8.
inline float widen_e4m3(uint32_t byte) {
    const Half half{uint16_t((byte & 128) << 8 | (byte & 127) << 7)};
    return (byte & 127) == 127 ? bit_cast<float>(0x7fc00000) : widen(half) * 256;
}

template <class T> T narrow(float value) {
    if constexpr (std::is_same_v<T, Half>)
        return sycl::bit_cast<Half>(sycl::half(value));
    else
        return from_float<T>(value);
}

template <class T> Pack<T, 2> narrow_pair(float first, float second) {
#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
    if constexpr (std::is_same_v<T, BFloat16>) {
        uint32_t pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
        return sycl::bit_cast<Pack<T, 2>>(pair);
    }
#endif
    return {{narrow<T>(first), narrow<T>(second)}};
}

template <class T, int N> Pack<float, N> widen(const Pack<T, N>& pack) {
    Pack<float, N> values;
    unroll<N>([&](int i) { values[i] = widen(pack[i]); });
    return values;
}

// N floats as the words that hold them. A CPU can gather words but not their halves, and takes many
// seconds to compile each load of those.
template <int N, class Access, class T>
auto load_words(Access, const T* data, int64_t at, int64_t count = 0) {
    constexpr int kWords = N * sizeof(T) / sizeof(uint32_t);
    if constexpr (std::is_same_v<Access, Whole>)
        return Whole::load<kWords>(reinterpret_cast<const uint32_t*>(data + at), 0);
    else
        return bit_cast<Pack<uint32_t, kWords>>(Partial::load<N>(data, at, count));
}

template <class T, int kWords> auto widen_words(const Pack<uint32_t, kWords>& words) {
    Pack<float, kWords * sizeof(uint32_t) / sizeof(T)> values;
    unroll<kWords>([&](int i) {
        if constexpr (std::is_same_v<T, float>) {
            values[i] = bit_cast<float>(words[i]);
        } else if constexpr (std::is_same_v<T, BFloat16>) {
            values[2 * i] = bit_cast<float>(words[i] << 16);
            values[2 * i + 1] = bit_cast<float>(words[i] & 0xffff0000u);
        } else {
            using Halves = _Float16 __attribute__((ext_vector_type(2)));
            const Halves pair = __builtin_bit_cast(Halves, words[i]);
            values[2 * i] = pair[0], values[2 * i + 1] = pair[1];
        }
    });
    return values;
}

template <int N, class T> Pack<float, N> load_floats(const T* data, int64_t at) {
    return widen_words<T>(load_words<N>(Whole{}, data, at));
}

template <class T, int N> Pack<T, N> narrow(const Pack<float, N>& values) {
    Pack<Pack<T, 2>, N / 2> pairs;
    unroll<N / 2>([&](int i) { pairs[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]); });
    return __builtin_bit_cast(Pack<T, N>, pairs);
}

// Integers order as these magnitudes do, with NaN above all.
inline int32_t magnitude_bits(float value) { return bit_cast<int32_t>(value) & kMagnitudeBits; }

// A tensor whose dtype a kernel learns when it runs, where that costs little and saves two kernels.
template <class Void> struct FloatsOf {
    Void* data;
    NybbleDtype dtype;

    explicit operator bool() const { return data != nullptr; }

    float operator[](int64_t at) const {
        return with_dtype(
            dtype, [&](auto type) { return widen(static_cast<const decltype(type)*>(data)[at]); });
    }

    void set(int64_t at, float value) const {
        with_dtype(dtype, [&](auto type) {
            static_cast<decltype(type)*>(data)[at] = narrow<decltype(type)>(value);
        });
    }
};

using Floats = FloatsOf<const void>;
using WritableFloats = FloatsOf<void>;

}  // namespace nybble
