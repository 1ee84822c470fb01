// Threads and scratch memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "interface.h"
#include "math/scales.h"

namespace nybble {

// Waking another thread costs about as much as streaming this many values.
constexpr int64_t kValuesPerThread = 1 << 15;

inline int useful_threads(int64_t threads, int64_t values) {
    return int(std::clamp<int64_t>(values / kValuesPerThread, 1, std::max<int64_t>(threads, 1)));
}

// Calls body(thread, begin, end) on even shares of [0, count). The body must not throw.
template <class Body> void parallel_for(int threads, int64_t count, const Body& body) {
#ifdef _OPENMP
    if (threads > 1 && count > 1) {
#pragma omp parallel num_threads(threads)
        {
            const int thread = omp_get_thread_num(), team = omp_get_num_threads();
            body(thread, count * thread / team, count * (thread + 1) / team);
        }
        return;
    }
#endif
    body(0, int64_t{0}, count);
}

// Memory that the calling thread keeps between calls, because fresh pages cost more than the
// arithmetic done on them. Each `Slot` type names one buffer.
template <class T, class Slot> T* scratch(int64_t count) {
    struct alignas(64) Line {
        char bytes[64];
    };
    thread_local std::vector<Line> lines;
    const size_t needed = size_t(ceil_div(count * int64_t{sizeof(T)}, sizeof(Line)));
    if (lines.size() < needed) lines = std::vector<Line>(needed);
    T* const buffer = reinterpret_cast<T*>(lines.data());
#ifdef __SANITIZE_ADDRESS__
    // What an earlier call needed must not hide an overflow.
    ASAN_POISON_MEMORY_REGION(buffer, lines.size() * sizeof(Line));
    ASAN_UNPOISON_MEMORY_REGION(buffer, count * sizeof(T));
#endif
    return buffer;
}

}  // namespace nybble
