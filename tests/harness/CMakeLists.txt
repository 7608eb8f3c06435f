# Backends that have one kernel each, and no stub for any other.
foreach(backend cpu cuda ascend)
  msf_kernel_library(msf_five_${backend} ${backend}.cpp)
endforeach()
target_link_libraries(msf_five_cpu PRIVATE msf_pool Threads::Threads)
target_include_directories(msf_five_cuda BEFORE PRIVATE ../emulators/cuda/include)
target_link_libraries(msf_five_cuda PRIVATE simt)
target_link_libraries(msf_five_ascend PRIVATE npu)
