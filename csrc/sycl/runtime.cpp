#include "sycl/runtime.h"

#include <cstdio>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "sycl/shapes.h"

namespace nybble {
namespace {

NybbleAllocator allocator = nullptr;

// Never freed: at exit the runtime may be gone before this library is.
int64_t new_cuda_queue(int64_t device_index, [[maybe_unused]] int64_t stream) {
#ifdef NYBBLE_WITH_CUDA
    constexpr sycl::backend kCuda = sycl::backend::ext_oneapi_cuda;
    const auto rethrow = [](const sycl::exception_list& errors) {
        for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
    };
    // Kernels are loaded once for each context.
    static auto& contexts = *new std::unordered_map<sycl::device, sycl::context>;
    static auto& mutex = *new std::mutex;
    const std::lock_guard lock(mutex);
    for (const sycl::platform& platform : sycl::platform::get_platforms()) {
        if (platform.get_backend() != kCuda) continue;
        for (const sycl::device& device : platform.get_devices()) {
            if (int64_t(sycl::get_native<kCuda>(device)) != device_index) continue;
            const sycl::context& context = contexts.try_emplace(device, device).first->second;
            // The public make_queue cannot be told that a stream is in order. The runtime would
            // then record and poll an event for each kernel, which breaks a graph's capture.
            return reinterpret_cast<int64_t>(new sycl::queue(
                sycl::detail::make_queue(stream, 0, context, &device, /*KeepOwnership=*/true,
                                         {sycl::property::queue::in_order{}}, rethrow, kCuda)));
        }
    }
#endif
    throw std::runtime_error("the SYCL runtime does not find cuda:" + std::to_string(device_index) +
                             "; it must come from a DPC++ distribution with NVIDIA support");
}

}  // namespace

void* allocate(int64_t size, const void* contents) {
    void* memory = nullptr;
    if (size == 0) return memory;
    if (allocator) allocator(size, contents, &memory);
    if (!memory) throw std::runtime_error("cannot allocate " + std::to_string(size) + " bytes");
    return memory;
}

}  // namespace nybble

int nybble_abi_version() { return NYBBLE_ABI_VERSION; }

const char* nybble_last_error() { return nybble::last_error().c_str(); }

void nybble_sycl_set_allocator(NybbleAllocator allocate) { nybble::allocator = allocate; }

int nybble_sycl_cpu_queue(int64_t* address) {
    return nybble::guarded([&] { *address = nybble::launcher::new_cpu_queue(); });
}

int nybble_sycl_cuda_queue(int64_t device_index, int64_t stream, int64_t* address) {
    return nybble::guarded([&] { *address = nybble::new_cuda_queue(device_index, stream); });
}

int nybble_sycl_describe(NybbleQueue* queue, char* name, int64_t size) {
    return nybble::guarded([&] {
        const nybble::launcher::Device device = nybble::launcher::device_of(queue->address);
        std::snprintf(name, size, "%s", device.name.c_str());
        queue->is_cpu = device.is_cpu;
        queue->compute_units = device.compute_units;
        // A build for GPUs is on a CPU to be tested, so it takes the same kernels as on a GPU.
        const bool has_twin = device.is_cpu && !std::is_same_v<nybble::Shape, nybble::CpuShape>;
        queue->matrix_columns = has_twin ? 16 : device.matrix_columns;
    });
}
