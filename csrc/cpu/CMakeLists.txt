# One library for each instruction set, so that the linker cannot mix their inline functions.
find_package(OpenMP COMPONENTS CXX)

function(add_cpu_library isa)
  set(target nybble_cpu_${isa})
  add_library(${target} MODULE runtime.cpp blockwise.cpp four_bit.cpp four_bit_matmul.cpp
              int8.cpp int8_matmul.cpp optimizer.cpp)
  string(TOUPPER ${isa} upper_isa)
  target_compile_definitions(${target} PRIVATE NYBBLE_ISA_${upper_isa})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  # No implicit fused multiply-add: decoding must round as the reference does.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION nybble/lib)
endfunction()

add_cpu_library(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_cpu_library(avx2 ${avx2_flags} -mtune=haswell)
  # GCC 12's own AVX-512 header trips its warnings about uninitialized values.
  add_cpu_library(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
                  -mtune=skylake-avx512 -Wno-uninitialized
                  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_cpu_library(neon)
endif()
