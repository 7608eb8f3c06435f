add_library(npu OBJECT machine.cpp)
target_include_directories(npu PUBLIC include)
target_compile_definitions(npu PUBLIC ASCENDC_CPU_DEBUG)
target_compile_options(npu PUBLIC -fno-strict-aliasing -ftree-vectorize -fcf-protection=none)

include(stubs.cmake)
emulated_stubs(stubs ${CMAKE_CURRENT_BINARY_DIR}/stubs ${MSF_ASCEND_KERNELS})
msf_kernel_library(msf_ascend_emulated ${stubs} ${MSF_ASCEND_HOST})
target_include_directories(msf_ascend_emulated PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/stubs)
add_executable(faulty_ascend faulty.cpp)
target_link_libraries(msf_ascend_emulated PRIVATE npu)
target_link_libraries(faulty_ascend PRIVATE npu)

add_executable(ascend_tiling tiling.cpp)
