// Launching the kernels that only NVIDIA's GPUs run.
#pragma once

#include "sycl/launch.h"
#include "sycl/packs.h"

namespace nybble::nvidia {

constexpr int kWarps = 8, kItems = 32 * kWarps;
using Worker = WorkerOf<kItems, 32>;

inline bool has_tensor_cores(const Queue& queue) { return !queue.is_cpu && queue.matrix_columns; }

// Calls body(worker, memory). Worker::local gives at most 48 KB, and this up to 99.
template <class Memory, int kResidentGroups, class Body>
void launch(const Queue& queue, int64_t groups, const Body& body) {
    static_assert(sizeof(Memory) <= 99 << 10, "some GPUs have no more");
    if (groups == 0) return;
    namespace experimental = sycl::ext::oneapi::experimental;
    experimental::submit(
        *reinterpret_cast<sycl::queue*>(queue.address), [&](sycl::handler& handler) {
            const sycl::local_accessor<Quad> local(ceil_div(sizeof(Memory), sizeof(Quad)), handler);
            const auto with_memory = [=](Worker worker) {
                body(worker, *reinterpret_cast<Memory*>(&local[0]));
            };
            using Named =
                Kernel<Shape, kItems, 32, kResidentGroups * kItems, decltype(with_memory)>;
            experimental::nd_launch(handler, sycl::nd_range<1>(groups * kItems, kItems),
                                    Named{with_memory});
        });
}

}  // namespace nybble::nvidia
