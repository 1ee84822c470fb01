// The Intel build holds its kernels as SPIR-V, a module for each, and hands them to the launcher.
#pragma once

#include "sycl/launcher/launcher.h"

namespace nybble {

const launcher::Module& module_of(const char* kernel);

}  // namespace nybble
