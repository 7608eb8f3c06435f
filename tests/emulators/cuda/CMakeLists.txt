# The scheduler stands for the hardware, so ThreadSanitizer must not take it for a thread's work.
add_library(simt OBJECT scheduler.cpp warp.cpp)
target_compile_options(simt PRIVATE -fno-sanitize=thread -fcf-protection=none)
if(CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  target_compile_definitions(simt PRIVATE FIBERS_UNDER_TSAN)
endif()
target_include_directories(simt BEFORE PUBLIC include)
target_compile_options(simt PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas)

set_source_files_properties(${MSF_CUDA_SOURCES} faulty.cu PROPERTIES LANGUAGE CXX)

msf_kernel_library(msf_cuda_emulated ${MSF_CUDA_SOURCES})
add_executable(faulty_cuda faulty.cu)
foreach(target msf_cuda_emulated faulty_cuda)
  target_include_directories(${target} BEFORE PRIVATE include)
  target_link_libraries(${target} PRIVATE simt)
endforeach()
