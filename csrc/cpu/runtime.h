// Threads and scratch memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "cpu/team.h"
#include "interface.h"
#include "math/scales.h"

#ifdef NYBBLE_GNU_OPENMP
// PyTorch's own threads on Linux. With a pragma, Clang would load a second runtime beside them.
extern "C" {
void GOMP_parallel(void (*call)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num(), omp_get_num_threads();
void omp_set_num_threads(int threads);
}
#endif

namespace nybble {

// Waking another thread costs about as much as streaming this many values.
constexpr int64_t kValuesPerThread = 1 << 15;

inline int useful_threads(int64_t threads, int64_t values) {
    return int(std::clamp<int64_t>(values / kValuesPerThread, 1, std::max<int64_t>(threads, 1)));
}

#ifdef NYBBLE_GNU_OPENMP
// Calls share(index, count) once on each of up to so many threads.
template <class Share> void on_threads(int threads, Share share) {
    const auto call = [](void* own) {
        (*static_cast<Share*>(own))(omp_get_thread_num(), omp_get_num_threads());
    };
    GOMP_parallel(call, &share, threads, 0);
}
#else
// It is never destroyed, because Windows cannot join threads while a library is unloaded.
struct SharedTeam {
    std::mutex in_use;
    Team* team = nullptr;
    int threads = 0;
};
inline SharedTeam shared_team;

template <class Share> void on_threads(int threads, Share share) {
    const std::unique_lock lock(shared_team.in_use, std::try_to_lock);
    if (!lock) return share(0, 1);  // another call is keeping the cores busy
    if (shared_team.threads < threads) {
        Team* const larger = new Team(threads);
        delete std::exchange(shared_team.team, larger);
        shared_team.threads = threads;
    }
    shared_team.team->run(threads, [&](int, int64_t index) { share(int(index), threads); });
}
#endif

// Calls body(thread, begin, end) on even shares of [0, count). The body must not throw.
template <class Body> void parallel_for(int threads, int64_t count, const Body& body) {
    if (threads <= 1 || count <= 1) return body(0, int64_t{0}, count);
    on_threads(threads, [&](int thread, int team) {
        body(thread, count * thread / team, count * (thread + 1) / team);
    });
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
