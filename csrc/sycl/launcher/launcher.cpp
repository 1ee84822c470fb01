#include "launcher.h"

#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include <sycl/sycl.hpp>

namespace nybble::launcher {
namespace {

namespace experimental = sycl::ext::oneapi::experimental;

sycl::queue& queue_at(int64_t address) { return *reinterpret_cast<sycl::queue*>(address); }

void rethrow(const sycl::exception_list& errors) {
    for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
}

// Every Intel GPU with matrix units multiplies int8, float16 and bfloat16 in tiles of one width.
int matrix_columns_of(const sycl::device& device) try {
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

// SPIR-V cannot ask for exact division, for addresses that reach past 4 GB of one allocation, or
// for the doubled registers that every GPU with matrix units has.
std::vector<std::string> options_for(const Module& module, const sycl::device& device) {
    const bool is_level_zero = device.get_backend() == sycl::backend::ext_oneapi_level_zero;
    std::vector<std::string> options;
    const auto add = [&](const char* for_level_zero, const char* for_opencl) {
        options.push_back(is_level_zero ? for_level_zero : for_opencl);
    };
    add("-ze-fp32-correctly-rounded-divide-sqrt", "-cl-fp32-correctly-rounded-divide-sqrt");
    if (device.is_gpu())
        add("-ze-opt-greater-than-4GB-buffer-required",
            "-cl-intel-greater-than-4GB-buffer-required");
    if (module.uses_matrix_units)
        add("-ze-opt-large-register-file", "-cl-intel-256-GRF-per-thread");
    return options;
}

sycl::kernel compile(const Module& module, const sycl::context& context,
                     const sycl::device& device) {
    const std::vector<std::byte> bytes(reinterpret_cast<const std::byte*>(module.begin),
                                       reinterpret_cast<const std::byte*>(module.end));
    auto source = experimental::create_kernel_bundle_from_source(
        context, experimental::source_language::spirv, bytes);
    const experimental::properties options{
        experimental::build_options(options_for(module, device))};
    return experimental::build(source, {device}, options).ext_oneapi_get_kernel(module.kernel);
}

sycl::kernel kernel_for(const Module& module, const sycl::queue& queue) {
    struct Compiled {
        sycl::context context;
        sycl::device device;
        sycl::kernel kernel;
    };
    // Never freed: at exit the runtime may be gone before this library is.
    static auto& known = *new std::unordered_map<const Module*, std::vector<Compiled>>;
    static auto& mutex = *new std::mutex;
    const sycl::context context = queue.get_context();
    const sycl::device device = queue.get_device();
    const std::lock_guard lock(mutex);
    std::vector<Compiled>& versions = known[&module];
    for (const Compiled& version : versions)
        if (version.context == context && version.device == device) return version.kernel;
    versions.push_back({context, device, compile(module, context, device)});
    return versions.back().kernel;
}

}  // namespace

int64_t new_cpu_queue() {
    const sycl::device device(sycl::cpu_selector_v);
    if (!device.has(sycl::aspect::usm_system_allocations))
        throw std::runtime_error("the SYCL CPU device cannot use the host's memory in place");
    return reinterpret_cast<int64_t>(
        new sycl::queue(device, rethrow, sycl::property::queue::in_order{}));
}

Device device_of(int64_t queue) {
    const sycl::device device = queue_at(queue).get_device();
    const bool is_opencl = device.get_backend() == sycl::backend::opencl;
    const std::string name = device.get_info<sycl::info::device::name>() +
                             (is_opencl ? " (OpenCL driver " : " (driver ") +
                             device.get_info<sycl::info::device::driver_version>() + ")";
    const int units = int(device.get_info<sycl::info::device::max_compute_units>());
    return {name, device.is_cpu(), matrix_columns_of(device), units};
}

void wait(int64_t queue) { queue_at(queue).wait_and_throw(); }

void launch(int64_t queue, const Module& module, const void* argument, size_t size, int64_t groups,
            int items) {
    const sycl::kernel kernel = kernel_for(module, queue_at(queue));
    // Unlike the queue's own submit, this records no event.
    experimental::submit(queue_at(queue), [&](sycl::handler& handler) {
        handler.set_arg(0, experimental::raw_kernel_arg(argument, size));
        handler.parallel_for(sycl::nd_range<1>(groups * items, items), kernel);
    });
}

}  // namespace nybble::launcher
