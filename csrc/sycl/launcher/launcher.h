// All that the Intel build asks of the SYCL runtime.
//
// No SYCL type appears here. So the kernels are compiled once, and only this small library is built
// for each major version of the runtime. Failures are thrown as std::exception.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#pragma GCC visibility push(default)

namespace nybble::launcher {

// A queue is the address of an in-order sycl::queue. This one lasts as long as the process.
int64_t new_cpu_queue();

struct Device {
    std::string name;  // with its driver
    bool is_cpu;
    int matrix_columns;  // of the tiles that its matrix units multiply; 0 if it has none
    int compute_units;
};

Device device_of(int64_t queue);

void wait(int64_t queue);

// A SPIR-V module whose kernel takes one argument. Its address must stay the same.
struct Module {
    const char* kernel;
    const uint32_t *begin, *end;
    bool uses_matrix_units;
};

// The driver compiles a module when it is first launched on a device.
void launch(int64_t queue, const Module& module, const void* argument, size_t size, int64_t groups,
            int items);

}  // namespace nybble::launcher

#pragma GCC visibility pop
