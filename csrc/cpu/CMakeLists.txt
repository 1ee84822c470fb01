# One library for each instruction set, so that the linker cannot mix their inline functions.
include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)

# On Linux the kernels share PyTorch's threads, which are GNU OpenMP's. Elsewhere they have their own.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(CMAKE_REQUIRED_LIBRARIES -l:libgomp.so.1)
  check_cxx_source_compiles("int main() {}" HAS_GNU_OPENMP)
  unset(CMAKE_REQUIRED_LIBRARIES)
endif()
if(HAS_GNU_OPENMP)
  add_compile_definitions(NYBBLE_GNU_OPENMP)
  link_libraries(-l:libgomp.so.1)
endif()
if(WIN32)
  add_link_options(-static)  # Python would not find the compiler's own libraries
  # GCC does not align the stack of Windows for AVX.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
endif()

function(compile_for isa target)
  string(TOUPPER ${isa} upper_isa)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(${target} PRIVATE NYBBLE_ISA_${upper_isa})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  # No implicit fused multiply-add: decoding must round as the reference does.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -Wall ${${isa}_flags})
endfunction()

function(add_shared_objects target isa flags)
  if(NOT TARGET ${target})
    add_library(${target} OBJECT ${ARGN})
    compile_for(${isa} ${target})
    target_compile_options(${target} PRIVATE ${flags})
  endif()
endfunction()

# Further arguments are flags for the 4-bit product alone. Libraries share what they can of the rest.
function(add_cpu_library name isa int8_flag)
  add_shared_objects(${isa}_kernels ${isa} "" runtime.cpp blockwise.cpp four_bit.cpp int8.cpp
                     optimizer.cpp experts.cpp groups.cpp decoder/ops.cpp)
  add_shared_objects(${isa}_int8${int8_flag} ${isa} "${int8_flag}" int8_matmul.cpp
                     trellis_product.cpp decoder/blocks.cpp)
  set(target nybble_cpu_${name})
  add_library(${target} MODULE four_bit_matmul.cpp $<TARGET_OBJECTS:${isa}_kernels>
              $<TARGET_OBJECTS:${isa}_int8${int8_flag}>)
  compile_for(${isa} ${target})
  target_compile_options(${target} PRIVATE ${int8_flag} ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION nybble/lib)
endfunction()

set(avx2_flags -mavx2 -mfma -mf16c -mtune=haswell)
# GCC 12's own AVX-512 header trips its warnings about uninitialized values.
set(avx512_flags -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -mtune=skylake-avx512 -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

add_cpu_library(portable portable "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_library(avx2 avx2 "")
  add_cpu_library(avx512bw avx512 "")
  add_cpu_library(avx512 avx512 -mavx512vnni)
  check_cxx_source_compiles([[
    __attribute__((target("avx512bf16"))) int knows() { return 0; }
    int main() { return __builtin_cpu_supports("avx512bf16"); }]] COMPILER_KNOWS_BF16)
  if(COMPILER_KNOWS_BF16)
    add_cpu_library(avx512bf16 avx512 -mavx512vnni -mavx512bf16)
    target_compile_definitions(portable_kernels PRIVATE NYBBLE_HAS_BF16_BUILD)
  endif()
  check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" ASSEMBLER_KNOWS_AMX)
  if(COMPILER_KNOWS_BF16 AND ASSEMBLER_KNOWS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_cpu_library(amx avx512 -mavx512vnni -mavx512bf16 -DNYBBLE_AMX)
    target_compile_definitions(portable_kernels PRIVATE NYBBLE_HAS_AMX_BUILD)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_cpu_library(neon neon "")
endif()
