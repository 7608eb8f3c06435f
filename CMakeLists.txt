cmake_minimum_required(VERSION 3.20)
project(mindspore_fused LANGUAGES CXX)

option(MSF_WERROR "Treat compiler warnings as errors" OFF)
option(MSF_PYTHON "Build the Python module" ON)
option(MSF_TESTS "Add the emulators and native test programs" OFF)
option(MSF_ASCEND "Build the Ascend kernels, with CANN" OFF)
set(MSF_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where they could run")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME package)  # The one that setup.py installs.

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(MSF_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
endif()
find_package(Threads REQUIRED)

# A kernel library is one backend's entry points, and what they share.
file(GLOB MSF_CORE_SOURCES CONFIGURE_DEPENDS csrc/core/*.cpp)
add_library(msf_core OBJECT ${MSF_CORE_SOURCES})

function(msf_kernel_library name)
  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE msf_core)
  # MindSpore calls dlclose() on it, which must not pull code from under sleeping threads.
  target_link_options(${name} PRIVATE LINKER:-z,nodelete LINKER:--no-undefined)
endfunction()

# One library per instruction set, from the same sources. Apart, the linker cannot hand an inline
# function compiled for one of them to another.
add_library(msf_pool OBJECT csrc/cpu/pool.cpp)

file(GLOB MSF_CPU_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cpp)
list(FILTER MSF_CPU_SOURCES EXCLUDE REGEX "/pool.cpp$")

function(msf_cpu_library isa)
  msf_kernel_library(msf_${isa} ${MSF_CPU_SOURCES})
  target_compile_options(msf_${isa} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(msf_${isa} PRIVATE msf_pool Threads::Threads)
  install(TARGETS msf_${isa} LIBRARY DESTINATION .)
endfunction()

msf_cpu_library(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  msf_cpu_library(avx2 -mavx2 -mfma -mf16c)
  msf_cpu_library(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

include(cmake/cuda.cmake)
include(cmake/ascend.cmake)

if(MSF_TESTS)
  add_subdirectory(tests)
endif()

if(MSF_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_host NO_EXTRAS csrc/bindings/host.cpp)
  install(TARGETS _host LIBRARY DESTINATION .)
endif()
