# Stands in for CANN's build of Ascend C kernels. It refuses what that cannot build, and compiles
# the rest over the emulator. Point ASCEND_HOME_PATH at tests/emulators/cann.
include(${CMAKE_CURRENT_LIST_DIR}/../../../../ascend/stubs.cmake)

if(NOT CMAKE_GENERATOR STREQUAL "Unix Makefiles")
  message(FATAL_ERROR "CANN's scripts find their objects only under Unix Makefiles")
endif()
# To CANN, a bare Ascend910B is an older chip.
string(TOLOWER "${SOC_VERSION}" lower_soc_version)
if(NOT lower_soc_version MATCHES "^ascend910b(1|2|2c|3|4|4-1)$")
  message(FATAL_ERROR "SOC_VERSION '${SOC_VERSION}' is not an Atlas A2 chip")
endif()
if(NOT EXISTS "${ASCEND_CANN_PACKAGE_PATH}/include/acl/acl.h")
  message(FATAL_ERROR "ASCEND_CANN_PACKAGE_PATH must name the toolkit")
endif()

# The kernels and the emulator. Like CANN's compiler, it sees none of the project's own settings.
function(add_device_code target)
  get_filename_component(root ${ASCEND_CANN_PACKAGE_PATH}/../../.. REALPATH)
  set(emulator ${root}/tests/emulators/ascend)
  add_library(${target}_kernels OBJECT ${ARGN})
  add_library(${target}_emulator OBJECT)
  file(GLOB sources ${emulator}/*.cpp)
  foreach(source ${sources})
    file(STRINGS ${source} is_program REGEX "^int main\\(")
    if(NOT is_program)
      target_sources(${target}_emulator PRIVATE ${source})
    endif()
  endforeach()
  set_target_properties(${target}_kernels ${target}_emulator PROPERTIES
    CXX_STANDARD 17
    POSITION_INDEPENDENT_CODE ON
    INCLUDE_DIRECTORIES "${emulator}/include;${root}"
    COMPILE_OPTIONS "-fno-strict-aliasing;-fcf-protection=none"
    # The emulator's cube_cores() makes way for the one that asks CANN.
    COMPILE_DEFINITIONS "ASCENDC_CPU_DEBUG;cube_cores=emulated_cube_cores")
  target_include_directories(${target}_emulator PRIVATE ${root}/csrc)
endfunction()

function(ascendc_library target type)
  set(generated ${CMAKE_BINARY_DIR}/auto_gen/${target})
  set(headers ${CMAKE_BINARY_DIR}/include/${target})
  set(host_stubs "#include \"structs.h\"\n#include \"runtime.h\"\n")
  set(device_stubs "")
  set(structs_and_sources "")
  foreach(source ${ARGN})
    get_filename_component(source ${source} ABSOLUTE)
    read_kernel(${source})
    stub_declaration(stub aclrtlaunch_${kernel} ${Args})
    stub_declaration(device_stub emulated_${kernel} ${Args})
    # As in CANN's header, the struct is not declared.
    file(CONFIGURE OUTPUT ${headers}/aclrtlaunch_${kernel}.h
      CONTENT "#pragma once\n#include \"acl/acl_base.h\"\n${stub};\n")
    write_emulated_stub(${generated}/${kernel}.cpp ${source} ${kernel} "${device_stub}")
    string(APPEND host_stubs
      "${device_stub};\n${stub} { return cann::launch(emulated_${kernel}, blocks, *args); }\n")
    list(APPEND device_stubs ${generated}/${kernel}.cpp)
    list(APPEND structs_and_sources --kernel ${Args} ${source})
  endforeach()
  file(CONFIGURE OUTPUT ${generated}/host_stub.cpp CONTENT "${host_stubs}")
  add_device_code(${target} ${device_stubs})

  add_custom_command(OUTPUT ${generated}/structs.h
    COMMAND python3 ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/copy_structs.py ${generated}/structs.h
      --compiler ${CMAKE_CXX_COMPILER} ${structs_and_sources}
      --includes "$<TARGET_PROPERTY:${target}_kernels,INCLUDE_DIRECTORIES>"
    COMMAND_EXPAND_LISTS VERBATIM)
  set_property(SOURCE ${generated}/host_stub.cpp PROPERTY OBJECT_DEPENDS ${generated}/structs.h)

  # CANN links each object in place, and at the next build its linker cannot read the result.
  add_custom_target(${target}_once VERBATIM
    COMMAND sh -c "mkdir ${generated}/built || { echo 'CANN cannot build twice in one tree'; false; }")
  add_dependencies(${target}_kernels ${target}_once)

  set(runtime ${ASCEND_CANN_PACKAGE_PATH}/runtime)
  add_library(${target} ${type} ${generated}/host_stub.cpp ${runtime}/runtime.cpp
    $<TARGET_OBJECTS:${target}_kernels> $<TARGET_OBJECTS:${target}_emulator>)
  target_compile_definitions(${target} PRIVATE _GLIBCXX_USE_CXX11_ABI=0)
  target_include_directories(${target}
    PRIVATE ${runtime} PUBLIC ${ASCEND_CANN_PACKAGE_PATH}/include INTERFACE ${headers})

  install(TARGETS ${target} DESTINATION lib)
  install(DIRECTORY ${CMAKE_BINARY_DIR}/include/ DESTINATION include COMPONENT asc-devkit)
endfunction()

function(ascendc_include_directories target scope)
  target_include_directories(${target}_kernels PRIVATE ${ARGN})
endfunction()
