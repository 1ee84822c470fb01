// Queues, temporary memory and errors.
#pragma once

#include <tuple>

#include <sycl/sycl.hpp>

#include "interface.h"
#include "math/scales.h"
#include "nybble_sycl.h"
#include "sycl/launcher/launcher.h"

namespace nybble {

using Queue = NybbleQueue;

// See NybbleAllocator.
void* allocate(int64_t size, const void* contents = nullptr);

// Arrays on the queue's device for the kernels of the current call, from one allocation.
template <class... T> std::tuple<T*...> temporaries(const int64_t (&counts)[sizeof...(T)]) {
    constexpr int64_t kSizes[] = {sizeof(T)...}, kAlignment = 64;
    int64_t offsets[sizeof...(T) + 1] = {};
    for (size_t i = 0; i < sizeof...(T); ++i)
        offsets[i + 1] = offsets[i] + ceil_div(counts[i] * kSizes[i], kAlignment) * kAlignment;
    char* memory = static_cast<char*>(allocate(offsets[sizeof...(T)]));
    const int64_t* offset = offsets;
    return {reinterpret_cast<T*>(memory + *offset++)...};
}

// Calls body(queue), and reports what fails.
template <class Body> int on_queue(int64_t context, const Body& body) {
    const Queue& queue = *reinterpret_cast<const Queue*>(context);
    const int status = guarded([&] { body(queue); });
    // PyTorch reads and frees CPU tensors without asking, also after a failure.
    return status | guarded([&] {
               if (queue.is_cpu) launcher::wait(queue.address);
           });
}

// Calls body(queue, T{}) for the type that `dtype` names.
template <class Body> int on_queue(int64_t context, NybbleDtype dtype, const Body& body) {
    return on_queue(context, [&](const Queue& queue) {
        with_dtype(dtype, [&](auto type) { body(queue, type); });
    });
}

}  // namespace nybble
