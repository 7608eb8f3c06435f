# Sets `kernel` and `Args` to the names of a file's kernel and of the struct that it takes.
function(read_kernel source)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(STRINGS ${source} entries REGEX "__global__")
  set(name "([A-Za-z0-9_]+)")
  if(NOT entries MATCHES "^extern \"C\" __global__ __aicore__ void ${name}\\(${name} args\\) {$")
    message(FATAL_ERROR "${source} must hold one kernel, which takes one struct by value")
  endif()
  set(kernel ${CMAKE_MATCH_1} PARENT_SCOPE)
  set(Args ${CMAKE_MATCH_2} PARENT_SCOPE)
endfunction()

# Sets `result` to the declaration of a function called `name` that has the form of CANN's stubs.
function(stub_declaration result name Args)
  set(${result} "extern \"C\" uint32_t ${name}(uint32_t blocks, void*, ${Args}* args)" PARENT_SCOPE)
endfunction()

# Writes `output`, which includes `source` and defines `stub` to start its kernel in the emulator.
function(write_emulated_stub output source kernel stub)
  file(CONFIGURE OUTPUT ${output} CONTENT "#include \"${source}\"
${stub} {\n  ICPU_RUN_KF(${kernel}, blocks, *args);\n  return 0;\n}\n")
endfunction()

# For each kernel file, writes a header in the place of the one that CANN's build generates, and
# its stub. Sets `result` to the stubs' sources.
function(emulated_stubs result folder)
  set(stubs "")
  foreach(source ${ARGN})
    read_kernel(${source})
    stub_declaration(stub aclrtlaunch_${kernel} ${Args})
    file(CONFIGURE OUTPUT ${folder}/aclrtlaunch_${kernel}.h
      CONTENT "#pragma once\n#include <cstdint>\nstruct ${Args};\n${stub};\n")
    write_emulated_stub(${folder}/${kernel}.cpp ${source} ${kernel} "${stub}")
    list(APPEND stubs ${folder}/${kernel}.cpp)
  endforeach()
  set(${result} ${stubs} PARENT_SCOPE)
endfunction()
