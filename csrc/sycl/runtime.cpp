#include "sycl/runtime.h"

#include <cstdio>
#include <mutex>
#include <stdexcept>
#include <unordered_map>

namespace nybble {
namespace {

NybbleAllocator allocator = nullptr;

void rethrow(const sycl::exception_list& errors) {
    for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
}

// Never freed: at exit the runtime may be gone before this library is.
int64_t keep(const sycl::queue& queue) { return reinterpret_cast<int64_t>(new sycl::queue(queue)); }

sycl::queue queue_on_stream(int64_t device_index, [[maybe_unused]] int64_t stream) {
#ifdef NYBBLE_WITH_CUDA
    constexpr sycl::backend kCuda = sycl::backend::ext_oneapi_cuda;
    for (const sycl::platform& platform : sycl::platform::get_platforms()) {
        if (platform.get_backend() != kCuda) continue;
        for (const sycl::device& device : platform.get_devices()) {
            if (int64_t(sycl::get_native<kCuda>(device)) != device_index) continue;
            // Kernels are loaded once for each context.
            static auto& contexts = *new std::unordered_map<sycl::device, sycl::context>;
            const sycl::context& context = contexts.try_emplace(device, device).first->second;
            // The public make_queue cannot be told that a stream is in order. The runtime would
            // then record and poll an event for each kernel, which breaks a graph's capture.
            return sycl::detail::make_queue(stream, 0, context, &device, /*KeepOwnership=*/true,
                                            {sycl::property::queue::in_order{}}, rethrow, kCuda);
        }
    }
#endif
    throw std::runtime_error("the SYCL runtime does not find cuda:" + std::to_string(device_index) +
                             "; it must come from a DPC++ distribution with NVIDIA support");
}

int find_matrix_unit_columns(const sycl::device& device) try {
    namespace experimental = sycl::ext::oneapi::experimental;
    if (device.get_backend() == sycl::backend::ext_oneapi_cuda) return 16;
    if (!device.is_gpu() || !device.has(sycl::aspect::ext_intel_matrix)) return 0;
    constexpr auto kInt8 = experimental::matrix::matrix_type::sint8;
    for (const auto& unit : device.get_info<experimental::info::device::matrix_combinations>()) {
        if (unit.atype == kInt8 && unit.btype == kInt8 && unit.ksize == 32 &&
            (unit.max_msize >= 8 || unit.msize == 8) && (unit.nsize == 8 || unit.nsize == 16))
            return int(unit.nsize);
    }
    return 0;
} catch (const sycl::exception&) {
    return 0;  // the runtime knows the units only of GPUs that are older than itself
}

std::mutex& devices_mutex() {
    static auto& mutex = *new std::mutex;
    return mutex;
}

}  // namespace

void* allocate(int64_t size, const void* contents) {
    void* memory = nullptr;
    if (size == 0) return memory;
    if (allocator) allocator(size, contents, &memory);
    if (!memory) throw std::runtime_error("cannot allocate " + std::to_string(size) + " bytes");
    return memory;
}

int matrix_unit_columns(const sycl::device& device) {
    static auto& known = *new std::unordered_map<sycl::device, int>;
    const std::lock_guard lock(devices_mutex());
    const auto found = known.find(device);
    if (found != known.end()) return found->second;
    return known.emplace(device, find_matrix_unit_columns(device)).first->second;
}

}  // namespace nybble

int nybble_abi_version() { return NYBBLE_ABI_VERSION; }

const char* nybble_last_error() { return nybble::last_error().c_str(); }

void nybble_sycl_set_allocator(NybbleAllocator allocate) { nybble::allocator = allocate; }

int nybble_sycl_cpu_queue(int64_t* context) {
    return nybble::guarded([&] {
        const sycl::device device(sycl::cpu_selector_v);
        if (!device.has(sycl::aspect::usm_system_allocations))
            throw std::runtime_error("the SYCL CPU device cannot use the host's memory in place");
        *context =
            nybble::keep(sycl::queue(device, nybble::rethrow, sycl::property::queue::in_order{}));
    });
}

int nybble_sycl_cuda_queue(int64_t device_index, int64_t stream, int64_t* context) {
    return nybble::guarded([&] {
        const std::lock_guard lock(nybble::devices_mutex());
        *context = nybble::keep(nybble::queue_on_stream(device_index, stream));
    });
}

int nybble_sycl_describe(int64_t context, char* text, int64_t size) {
    return nybble::on_queue(context, [&](sycl::queue& queue) {
        const sycl::device device = queue.get_device();
        std::snprintf(text, size, "%s%s", device.get_info<sycl::info::device::name>().c_str(),
                      nybble::matrix_unit_columns(device) ? " with matrix units" : "");
    });
}
