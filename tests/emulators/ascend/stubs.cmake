# For each kernel file, writes the header that CANN's build would generate, and a stub that starts
# the kernel in the emulator. Sets `result` to the stubs' sources, which include the kernels'.
function(emulated_stubs result folder)
  set(stubs "")
  foreach(source ${ARGN})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(STRINGS ${source} entries REGEX "__global__")
    if(NOT entries MATCHES "^extern \"C\" __global__ __aicore__ void ([a-z_]+)\\(([A-Za-z]+) args\\) {$")
      message(FATAL_ERROR "${source} must hold one kernel, which takes one struct by value")
    endif()
    set(kernel ${CMAKE_MATCH_1})
    set(Args ${CMAKE_MATCH_2})
    set(stub "extern \"C\" uint32_t aclrtlaunch_${kernel}(uint32_t blocks, void*, ${Args}* args)")
    file(CONFIGURE OUTPUT ${folder}/aclrtlaunch_${kernel}.h
      CONTENT "#pragma once\n#include <cstdint>\nstruct ${Args};\n${stub};\n")
    file(CONFIGURE OUTPUT ${folder}/${kernel}.cpp CONTENT "#include \"${source}\"
${stub} {\n  ICPU_RUN_KF(${kernel}, blocks, *args);\n  return 0;\n}\n")
    list(APPEND stubs ${folder}/${kernel}.cpp)
  endforeach()
  set(${result} ${stubs} PARENT_SCOPE)
endfunction()
