// Dealing work out to a team of threads.
#pragma once

#include "cpu/runtime.h"

namespace nybble {

// OpenMP's threads in the form of a team, for an op that runs between PyTorch's own.
struct OpenMpTeam {
    int threads;

    int size() const { return threads; }

    template <class Body> void run(int64_t count, const Body& body) const {
        parallel_for(threads, count, [&](int thread, int64_t begin, int64_t end) {
            for (int64_t task = begin; task < end; ++task) body(thread, task);
        });
    }
};

// Calls body(thread, row) for rows of `width` values, in tasks that are worth handing over.
template <class Threads, class Body>
void each_row(Threads& team, int64_t rows, int64_t width, const Body& body) {
    const int64_t together = ceil_div(4096, std::max<int64_t>(width, 1));
    team.run(ceil_div(rows, together), [&](int thread, int64_t task) {
        for (int64_t row = task * together; row < std::min(rows, (task + 1) * together); ++row)
            body(thread, row);
    });
}

// A scratch buffer for each thread of a team.
template <class T, class Slot> class PerThread {
public:
    PerThread(int threads, int64_t count)
        : stride_(ceil_div(count, 128) * 128), memory_(scratch<T, Slot>(threads * stride_)) {}

    T* operator[](int thread) const { return memory_ + thread * stride_; }

private:
    int64_t stride_;
    T* memory_;
};

}  // namespace nybble
