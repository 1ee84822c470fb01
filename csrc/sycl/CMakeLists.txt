# One library for each target. The SYCL compiler is run by hand, so that the CPU kernels keep the
# system's compiler, whose OpenMP pool they share with PyTorch.
find_program(SYCL_COMPILER NAMES icpx HINTS ENV CMPLR_ROOT ENV ONEAPI_ROOT
             PATH_SUFFIXES bin compiler/latest/bin DOC "icpx, or the clang++ of a DPC++ build")
if(NOT SYCL_COMPILER OR NOT EXISTS "${SYCL_COMPILER}")
  message(FATAL_ERROR "The SYCL backend needs a DPC++ compiler: source oneAPI's setvars.sh, "
                      "or give its path in SYCL_COMPILER (now: ${SYCL_COMPILER}).")
endif()

# The loader checks the runtime against this record before it opens a library.
get_filename_component(compiler "${SYCL_COMPILER}" REALPATH)
get_filename_component(compiler_folder "${compiler}" DIRECTORY)
get_filename_component(runtime "${compiler_folder}/../lib/libsycl.so" REALPATH)
if(NOT runtime MATCHES "^(.*/libsycl\\.so\\.[0-9]+)")
  message(FATAL_ERROR "${SYCL_COMPILER} has no SYCL runtime at ${runtime}.")
endif()
file(GENERATE OUTPUT sycl_runtime.txt CONTENT "${CMAKE_MATCH_1}\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/sycl_runtime.txt DESTINATION nybble/lib)

# Rounding must be the reference's: no implicit fused multiply-add, and exact division.
set(flags -fsycl -std=c++17 -O3 -DNDEBUG -Wall -fPIC -shared -fvisibility=hidden -ffp-model=precise
    -ffp-contract=off -Wno-overriding-option -foffload-fp32-prec-div -foffload-fp32-prec-sqrt -fno-math-errno
    -fno-sycl-id-queries-fit-in-int -I${PROJECT_SOURCE_DIR}/csrc)
# What a kernel passes to a function that is not inlined leaves the registers.
list(APPEND flags -Xarch_device -mllvm=-inline-threshold=1000000)
if(compiler MATCHES "icpx$")
  list(APPEND flags -static-intel)
endif()

# SYCL's headers take longer to compile than any source here, so all are compiled as one.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB headers CONFIGURE_DEPENDS *.h ../*.h ../math/*.h)
list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
string(JOIN "" includes ${includes})
file(GENERATE OUTPUT all.cpp CONTENT "${includes}")

function(add_sycl_library name shape)
  set(library ${CMAKE_CURRENT_BINARY_DIR}/libnybble_sycl_${name}.so)
  add_custom_command(
    OUTPUT ${library}
    COMMAND ${SYCL_COMPILER} ${flags} -DNYBBLE_SHAPE=${shape} ${ARGN} all.cpp -o ${library}
    DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/all.cpp ${sources} ${headers}
    COMMENT "Building the SYCL kernels for ${name}"
    VERBATIM)
  add_custom_target(nybble_sycl_${name} ALL DEPENDS ${library})
  install(PROGRAMS ${library} DESTINATION nybble/lib)
endfunction()

function(add_nvidia_library)
  set(SYCL_CUDA_ARCH sm_80 CACHE STRING "The oldest NVIDIA GPU to run on: sm_80 or later")
  find_path(CUDAToolkit_ROOT nvvm/libdevice/libdevice.10.bc
            PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda NO_DEFAULT_PATH)
  if(NOT CUDAToolkit_ROOT)
    message(FATAL_ERROR "SYCL_TARGET=NVIDIA needs the CUDA toolkit: set CUDA_HOME.")
  endif()
  configure_file(fatbinary.in tools/fatbinary @ONLY)
  add_sycl_library(nvidia NvidiaShape -fsycl-targets=nvidia_gpu_${SYCL_CUDA_ARCH},spir64
                   -fsycl-device-code-split=per_kernel --cuda-path=${CUDAToolkit_ROOT} -Btools
                   -Wno-unknown-cuda-version -DNYBBLE_WITH_CUDA)
endfunction()

# The GPU libraries hold SPIR-V, so they also run on the CPU device, which is how CI tests them.
string(TOUPPER "${SYCL_TARGET}" targets)
string(REPLACE "," ";" targets "${targets}")
foreach(target IN LISTS targets)
  if(target STREQUAL "CPU")
    add_sycl_library(cpu CpuShape -fsycl-targets=spir64_x86_64)
  elseif(target STREQUAL "INTEL")
    add_sycl_library(intel IntelShape -fsycl-targets=spir64 -fsycl-device-code-split=per_kernel)
  elseif(target STREQUAL "NVIDIA")
    add_nvidia_library()
  else()
    message(FATAL_ERROR "SYCL_TARGET must name INTEL, NVIDIA or CPU, got ${target}.")
  endif()
endforeach()
