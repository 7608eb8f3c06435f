file(GLOB MSF_CUDA_SOURCES CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu)

if(MSF_CUDA STREQUAL "AUTO")
  find_library(MSF_CUDA_DRIVER libcuda.so.1 PATHS /usr/local/nvidia/lib64 /usr/lib/wsl/lib)
  if(NOT MSF_CUDA_DRIVER)
    return()
  endif()
elseif(NOT MSF_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # Look again: nvcc may have been installed since.
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  set(cause "No working nvcc was found. Put it on PATH or in CUDACXX. If it refuses your GCC, \
name an older one in CUDAHOSTCXX.")
  if(MSF_CUDA STREQUAL "AUTO")
    message(WARNING "Building without the CUDA kernels. ${cause}")
    return()
  endif()
  message(FATAL_ERROR "${cause}")
endif()

enable_language(CUDA)
include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)

msf_kernel_library(msf_cuda ${MSF_CUDA_SOURCES})
set_target_properties(msf_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
# MindSpore has a CUDA runtime of its own in the process.
target_link_options(msf_cuda PRIVATE LINKER:--exclude-libs,ALL)
# From 12.8 on, nvcc warns of sm_70 in every file.
target_compile_options(msf_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Wno-deprecated-gpu-targets>)
if(MSF_WERROR)
  target_compile_options(msf_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:\
SHELL:-Werror all-warnings -Xptxas --warn-on-spills,--warn-on-local-memory-usage>")
endif()
install(TARGETS msf_cuda LIBRARY DESTINATION .)
