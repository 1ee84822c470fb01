# One library for each target. The SYCL compiler is run by hand, so that the CPU kernels keep the
# system's compiler, whose OpenMP pool they share with PyTorch.
find_program(SYCL_COMPILER NAMES icpx HINTS ENV CMPLR_ROOT ENV ONEAPI_ROOT
             PATH_SUFFIXES bin compiler/latest/bin DOC "icpx, or the clang++ of a DPC++ build")
if(NOT SYCL_COMPILER OR NOT EXISTS "${SYCL_COMPILER}")
  message(FATAL_ERROR "The SYCL backend needs a DPC++ compiler: source oneAPI's setvars.sh, "
                      "or give its path in SYCL_COMPILER (now: ${SYCL_COMPILER}).")
endif()

get_filename_component(compiler "${SYCL_COMPILER}" REALPATH)
get_filename_component(compiler_prefix "${compiler}/../.." ABSOLUTE)
string(TOUPPER "${SYCL_TARGET}" targets)
string(REPLACE "," ";" targets "${targets}")

set(host_flags -std=c++17 -DNDEBUG -Wall -fPIC -fvisibility=hidden)
set(link_flags -shared -Wl,--no-undefined,--as-needed)
if(compiler MATCHES "icpx$")
  list(APPEND link_flags -static-intel)
endif()

# Sets `launcher` and `runtime` to the paths of the two. All launchers have one soname, so a library
# of kernels takes whichever has been loaded.
function(add_launcher prefix)
  file(GLOB runtime LIST_DIRECTORIES false ${prefix}/lib/libsycl.so.[0-9] ${prefix}/lib/libsycl.so.[0-9][0-9])
  if(NOT runtime MATCHES "^[^;]*\\.([0-9]+)$")
    message(FATAL_ERROR "${prefix}/lib must hold one SYCL runtime, libsycl.so.N.")
  endif()
  set(name nybble_sycl_launcher_${CMAKE_MATCH_1})
  set(launcher ${CMAKE_CURRENT_BINARY_DIR}/lib${name}.so)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/launcher/launcher)
  if(NOT TARGET ${name})
    add_custom_command(
      OUTPUT ${launcher}
      COMMAND ${SYCL_COMPILER} ${host_flags} -O2 -isystem ${prefix}/include
              -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING ${source}.cpp ${link_flags} ${runtime}
              -Wl,-soname,libnybble_sycl_launcher.so -o ${launcher}
      DEPENDS ${source}.cpp ${source}.h
      COMMENT "Building the SYCL launcher for libsycl.so.${CMAKE_MATCH_1}"
      VERBATIM)
    add_custom_target(${name} ALL DEPENDS ${launcher})
    install(PROGRAMS ${launcher} DESTINATION nybble/lib)
  endif()
  set(launcher ${launcher} PARENT_SCOPE)
  set(launcher_target ${name} PARENT_SCOPE)
  set(runtime ${runtime} PARENT_SCOPE)
endfunction()

add_launcher(${compiler_prefix})
set(own_launcher ${launcher})
set(own_launcher_target ${launcher_target})
if(NOT SYCL_RUNTIMES)
  # A build for this machine may use the compiler's runtime.
  file(GENERATE OUTPUT sycl_runtime.txt CONTENT "${runtime}\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/sycl_runtime.txt DESTINATION nybble/lib)
elseif(NOT targets STREQUAL "INTEL")
  message(FATAL_ERROR "Only SYCL_TARGET=INTEL can be built for other runtimes (SYCL_RUNTIMES).")
endif()
string(REPLACE "," ";" prefixes "${SYCL_RUNTIMES}")
foreach(prefix IN LISTS prefixes)
  add_launcher(${prefix})
endforeach()

# Rounding must be the reference's: no implicit fused multiply-add, and exact division.
set(flags -fsycl ${host_flags} -O3 -ffp-model=precise -ffp-contract=off -Wno-overriding-option
    -foffload-fp32-prec-div -foffload-fp32-prec-sqrt -fno-math-errno -fno-sycl-id-queries-fit-in-int
    -I${PROJECT_SOURCE_DIR}/csrc)
# What a kernel passes to a function that is not inlined leaves the registers.
list(APPEND flags -Xarch_device -mllvm=-inline-threshold=1000000)

# SYCL's headers take longer to compile than any source here, so all are compiled as one.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB headers CONFIGURE_DEPENDS *.h *.S launcher/*.h nvidia/*.h ../*.h ../math/*.h)
list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
string(JOIN "" includes ${includes})
file(GENERATE OUTPUT all.cpp CONTENT "${includes}")

# The last of the commands is given the flags for linking.
function(add_sycl_library name)
  set(library ${CMAKE_CURRENT_BINARY_DIR}/libnybble_sycl_${name}.so)
  add_custom_command(
    OUTPUT ${library}
    ${ARGN} ${link_flags} ${own_launcher} -o ${library}
    DEPENDS ${CMAKE_CURRENT_BINARY_DIR}/all.cpp ${sources} ${headers} ${own_launcher_target}
    COMMENT "Building the SYCL kernels for ${name}"
    VERBATIM)
  add_custom_target(nybble_sycl_${name} ALL DEPENDS ${library})
  install(PROGRAMS ${library} DESTINATION nybble/lib)
endfunction()

# This one does not link the runtime. It holds its SPIR-V as data, and passes each kernel's argument
# whole, so the compiler must drop none.
function(add_intel_library)
  set(spirv ${flags} -fsycl-targets=spir64 -fsycl-device-code-split=per_kernel
      -fno-sycl-dead-args-optimization -fno-sycl-instrument-device-code)
  add_sycl_library(intel
    COMMAND ${SYCL_COMPILER} ${spirv} -DNYBBLE_SHAPE=IntelShape -DNYBBLE_THROUGH_LAUNCHER -c all.cpp -o intel.o
    COMMAND sh -c "rm -rf modules && mkdir modules"
    COMMAND ${SYCL_COMPILER} ${spirv} -fsycl-link -save-offload-code=modules intel.o -o intel_images.o
    COMMAND sh -c "cat modules/*.spv >modules.spv"
    COMMAND ${SYCL_COMPILER} -fno-sycl intel.o ${CMAKE_CURRENT_SOURCE_DIR}/modules.S)
endfunction()

function(add_nvidia_library)
  set(SYCL_CUDA_ARCH sm_80 CACHE STRING "The oldest NVIDIA GPU to run on: sm_80 or later")
  find_path(CUDAToolkit_ROOT nvvm/libdevice/libdevice.10.bc
            PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda NO_DEFAULT_PATH)
  if(NOT CUDAToolkit_ROOT)
    message(FATAL_ERROR "SYCL_TARGET=NVIDIA needs the CUDA toolkit: set CUDA_HOME.")
  endif()
  configure_file(fatbinary.in tools/fatbinary @ONLY)
  # No launch has an offset, for which each kernel would be compiled a second time.
  add_sycl_library(nvidia
    COMMAND ${SYCL_COMPILER} ${flags} -DNYBBLE_SHAPE=NvidiaShape -DNYBBLE_WITH_CUDA
            -fsycl-targets=nvidia_gpu_${SYCL_CUDA_ARCH},spir64 -fsycl-device-code-split=per_kernel
            -mllvm -enable-global-offset=false -fsycl-max-parallel-link-jobs=2
            --cuda-path=${CUDAToolkit_ROOT} -Btools -Wno-unknown-cuda-version all.cpp)
endfunction()

# The GPU libraries hold SPIR-V, so they also run on the CPU device, which is how CI tests them.
foreach(target IN LISTS targets)
  if(target STREQUAL "CPU")
    add_sycl_library(cpu
      COMMAND ${SYCL_COMPILER} ${flags} -DNYBBLE_SHAPE=CpuShape -fsycl-targets=spir64_x86_64 all.cpp)
  elseif(target STREQUAL "INTEL")
    add_intel_library()
  elseif(target STREQUAL "NVIDIA")
    add_nvidia_library()
  else()
    message(FATAL_ERROR "SYCL_TARGET must name INTEL, NVIDIA or CPU, got ${target}.")
  endif()
endforeach()
