# Built on demand by tests/builds.py, and never installed.
include_directories(${PROJECT_SOURCE_DIR})

add_executable(driver native/driver.cpp)
target_link_libraries(driver PRIVATE ${CMAKE_DL_LIBS})

add_subdirectory(emulators/cuda)
add_subdirectory(emulators/ascend)
add_subdirectory(harness)

# The products, in AVX-512's geometry and with its bfloat16 instructions in software, for any CPU.
set(products ${MSF_CPU_SOURCES})
list(FILTER products INCLUDE REGEX "/(attention[a-z_]*|dense|factors|gemm|matmul|pack|rows).cpp$")
msf_kernel_library(msf_avx512_bf16_emulated ${products})
target_compile_options(msf_avx512_bf16_emulated PRIVATE -DMSF_EMULATE_AVX512_BF16 -Wno-psabi)
target_link_libraries(msf_avx512_bf16_emulated PRIVATE msf_pool Threads::Threads)

if(CMAKE_CXX_FLAGS MATCHES "fuzzer")
  add_executable(fuzz native/fuzz.cpp ${MSF_CPU_SOURCES})
  target_link_libraries(fuzz PRIVATE msf_core msf_pool Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer -rdynamic)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
    target_compile_options(fuzz PRIVATE -mavx2 -mfma -mf16c)
  endif()
endif()
