cmake_minimum_required(VERSION 3.18)
project(nybble LANGUAGES NONE)

# Python reads the libraries' declarations from these.
install(FILES csrc/nybble.h csrc/nybble_decoder.h csrc/nybble_sycl.h DESTINATION nybble/lib)

option(NYBBLE_SYCL "Build the SYCL backend" OFF)
set(SYCL_TARGET INTEL CACHE STRING "INTEL, NVIDIA or CPU; or several, with commas between them")
set(SYCL_RUNTIMES "" CACHE STRING "The prefixes of more SYCL runtimes to run on, with commas between them")
if(NYBBLE_SYCL)
  add_subdirectory(csrc/sycl)
endif()

# Without a compiler the package still installs, and runs on its reference backend.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found: nybble is built without its CPU kernels.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang|IntelLLVM")
  message(WARNING "The CPU kernels need GCC or Clang: nybble is built without them.")
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_subdirectory(csrc/cpu)
