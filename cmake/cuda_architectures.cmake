# The last of each list is also kept as PTX, for newer cards.
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  set(CMAKE_CUDA_ARCHITECTURES 70-real 80)
elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  set(CMAKE_CUDA_ARCHITECTURES 70-real 75-real 80-real 90)
else()
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # nvcc 13 has no sm_70.
endif()
