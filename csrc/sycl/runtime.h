// Queues, temporary memory and errors.
#pragma once

#include <tuple>

#include <sycl/sycl.hpp>

#include "interface.h"
#include "math/scales.h"
#include "nybble_sycl.h"

namespace nybble {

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
    sycl::queue& queue = *reinterpret_cast<sycl::queue*>(context);
    const int status = guarded([&] { body(queue); });
    // PyTorch reads and frees CPU tensors without asking, also after a failure.
    return status | guarded([&] {
               if (queue.get_device().is_cpu()) queue.wait_and_throw();
           });
}

// Calls body(queue, T{}) for the type that `dtype` names.
template <class Body> int on_queue(int64_t context, NybbleDtype dtype, const Body& body) {
    return on_queue(context, [&](sycl::queue& queue) {
        with_dtype(dtype, [&](auto type) { body(queue, type); });
    });
}

// The columns of the tiles that a device's matrix units multiply in int8; 0 if it has none.
int matrix_unit_columns(const sycl::device& device);

}  // namespace nybble
