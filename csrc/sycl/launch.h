// Launching kernels, and a work-item's place in them.
#pragma once

#include "sycl/modules.h"
#include "sycl/runtime.h"
#include "sycl/shapes.h"
#include "sycl/unroll.h"

namespace nybble {

template <int kItems, int kWidth> class WorkerOf {
public:
    static constexpr int kSize = kItems;

    explicit WorkerOf(sycl::nd_item<1> item) : item_(item) {}

    sycl::group<1> group() const { return item_.get_group(); }
    sycl::sub_group sub_group() const { return item_.get_sub_group(); }

    int lane() const { return int(sub_group().get_local_linear_id()); }
    int local_sub_group() const {
        return kItems == kWidth ? 0 : int(sub_group().get_group_linear_id());
    }
    int local_index() const { return local_sub_group() * kWidth + lane(); }
    int64_t group_index() const { return int64_t(item_.get_group(0)); }
    int64_t global_sub_group() const {
        return group_index() * (kItems / kWidth) + local_sub_group();
    }

    // The work-group's local memory. Call this once for each object, from every work-item.
    template <class T> [[gnu::always_inline]] T& local() const {
        return *sycl::ext::oneapi::group_local_memory_for_overwrite<T>(group());
    }

    // The work-group, or its only sub-group, which a CPU coordinates at no cost.
    auto team() const {
        if constexpr (kItems == kWidth)
            return sub_group();
        else
            return group();
    }
    void barrier() const { sycl::group_barrier(team()); }

    // In a fixed order, which SYCL's own reduction does not promise.
    template <class T> T sum_of_lanes(T value) const {
#pragma unroll
        for (int distance = kWidth / 2; distance; distance /= 2)
            value += sycl::permute_group_by_xor(sub_group(), value, distance);
        return value;
    }

private:
    sycl::nd_item<1> item_;
};

using Worker = WorkerOf<kGroupSize, kLanes>;

// An NVIDIA multiprocessor shares 65,536 registers among the work-items that are resident on it.
// Unless a kernel says how many those should be, the assembler may leave room for very few.
constexpr int kManyResident = 1280;

// Kernels' names are global in a process. `Target` keeps those of two libraries apart.
template <class Target, int kItems, int kWidth, int kResident, class Body> struct Kernel {
    Body body;

#if defined(__SYCL_DEVICE_ONLY__) && defined(__NVPTX__)
    [[intel::max_work_group_size(1, 1, kItems), intel::min_work_groups_per_cu(kResident / kItems)]]
#else
    [[sycl::reqd_work_group_size(kItems)]]
#endif
    [[sycl::reqd_sub_group_size(kWidth)]] void operator()(sycl::nd_item<1> item) const {
        body(WorkerOf<kItems, kWidth>(item));
    }
};

// Calls body(worker) in `groups` work-groups of kItems work-items, in sub-groups of kWidth.
template <int kItems = kGroupSize, int kWidth = kLanes, int kResident = kManyResident, class Body>
void launch(const Queue& queue, int64_t groups, const Body& body) {
    if (groups == 0) return;
    using Named = Kernel<Shape, kItems, kWidth, kResident, Body>;
#if defined(NYBBLE_THROUGH_LAUNCHER) && !defined(__SYCL_DEVICE_ONLY__)
    static const launcher::Module& module = module_of(__builtin_sycl_unique_stable_name(Named));
    launcher::launch(queue.address, module, &body, sizeof body, groups, kItems);
#else
    // Unlike parallel_for, this records no event.
    sycl::ext::oneapi::experimental::nd_launch(*reinterpret_cast<sycl::queue*>(queue.address),
                                               sycl::nd_range<1>(groups * kItems, kItems),
                                               Named{body});
#endif
}

// The last work-group may have sub-groups to spare.
template <int kResident = kManyResident, class Body>
void launch_sub_groups(const Queue& queue, int64_t count, const Body& body) {
    launch<kGroupSize, kLanes, kResident>(queue, ceil_div(count, Shape::kSubGroups), body);
}

// Calls body(row, column) for each cell. A sub-group's lanes take neighbouring columns.
template <int kResident = kManyResident, class Body>
void for_each_cell(const Queue& queue, int64_t rows, int64_t columns, const Body& body) {
    constexpr int kCells = Shape::kStretch / kRun / 2;
    const int64_t pieces = ceil_div(columns, kCells);
    launch_sub_groups<kResident>(queue, rows * pieces, [=](Worker worker) {
        const int64_t row = worker.global_sub_group() / pieces;
        const int64_t first = (worker.global_sub_group() - row * pieces) * kCells;
        const int64_t end = row < rows ? std::min(first + kCells, columns) : 0;
        for (int64_t start = first; start < end; start += kLanes)
            if (start + worker.lane() < end) body(row, start + worker.lane());
    });
}

template <class Body> void for_each_index(const Queue& queue, int64_t count, const Body& body) {
    for_each_cell(queue, 1, count, [=](int64_t, int64_t index) { body(index); });
}

template <class T>
using Atomic = sycl::atomic_ref<T, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                sycl::access::address_space::global_space>;

template <class T> void clear(const Queue& queue, T* data, int64_t count) {
    for_each_index(queue, count, [=](int64_t index) { data[index] = 0; });
}

}  // namespace nybble
