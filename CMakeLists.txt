cmake_minimum_required(VERSION 3.18)
project(lockstep LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # Or the next build would remember that there was none.
  message(FATAL_ERROR "Lockstep's CPU kernels need a C++20 compiler, and none that works was found. "
                      "Install GCC or Clang (on Debian or Ubuntu: g++ and python3-dev), or set CXX.")
endif()
enable_language(CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Lockstep's CPU kernels use the vector extensions of GCC and Clang.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native csrc/module.cpp csrc/arguments.cpp csrc/expert_worker.cpp csrc/levels.cpp csrc/pool.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

set(levels PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND levels AVX2 AVX512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND levels NEON)
endif()

foreach(level IN LISTS levels)
  add_library(kernels_${level} OBJECT csrc/kernels.cpp)
  target_compile_definitions(kernels_${level} PRIVATE LOCKSTEP_${level})
  # A compiler free to fuse a multiply and an add could do so in one tile shape and not in another.
  target_compile_options(kernels_${level} PRIVATE -O3 -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra)
  target_compile_definitions(_native PRIVATE LOCKSTEP_HAS_${level})
  target_link_libraries(_native PRIVATE kernels_${level})
endforeach()

install(TARGETS _native LIBRARY DESTINATION lockstep/ops/cpu)
