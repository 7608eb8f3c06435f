file(GLOB MSF_ASCEND_KERNELS CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/ascend/kernels/*.cpp)
file(GLOB MSF_ASCEND_HOST CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/ascend/host/*.cpp)
if(NOT MSF_ASCEND)
  return()
endif()

set(ASCEND_CANN_PACKAGE_PATH "$ENV{ASCEND_HOME_PATH}")
find_file(MSF_ASCENDC_CMAKE ascendc.cmake NO_DEFAULT_PATH PATHS
  ${ASCEND_CANN_PACKAGE_PATH}/compiler/tikcpp/ascendc_kernel_cmake
  ${ASCEND_CANN_PACKAGE_PATH}/tools/tikcpp/ascendc_kernel_cmake)
if(NOT MSF_ASCENDC_CMAKE)
  message(FATAL_ERROR "MINDSPORE_FUSED_ASCEND=1 needs the CANN toolkit, and there is none at \
ASCEND_HOME_PATH ('${ASCEND_CANN_PACKAGE_PATH}'). Install it, and source its set_env.sh.")
endif()

set(RUN_MODE npu)
set(SOC_VERSION "$ENV{SOC_VERSION}")
if(SOC_VERSION MATCHES "^[Aa]scend910[Bb](1|2|2[Cc])$")
  set(cube_cores 24)
elseif(SOC_VERSION MATCHES "^[Aa]scend910[Bb](3|4|4-1)$")
  set(cube_cores 20)
else()
  message(FATAL_ERROR "Set SOC_VERSION to your chip, from Ascend910B1 to Ascend910B4, as \
`npu-smi info` names it. It is '${SOC_VERSION}'.")
endif()

include(${MSF_ASCENDC_CMAKE})
ascendc_library(msf_ascend_kernels STATIC ${MSF_ASCEND_KERNELS})
ascendc_include_directories(msf_ascend_kernels PRIVATE ${PROJECT_SOURCE_DIR}/csrc)

msf_kernel_library(msf_ascend ${MSF_ASCEND_HOST} csrc/ascend/chip.cpp)
target_compile_definitions(msf_ascend PRIVATE MSF_CUBE_CORES=${cube_cores})
target_link_libraries(msf_ascend PRIVATE msf_ascend_kernels)
install(TARGETS msf_ascend LIBRARY DESTINATION .)

# The glue works only with the MindSpore that compiled it, so that happens at first use.
install(DIRECTORY csrc/ascend/glue DESTINATION csrc/ascend)
install(FILES csrc/ascend/arguments.h csrc/ascend/attention_arguments.h csrc/ascend/context.h DESTINATION csrc/ascend)
install(FILES csrc/core/aot.h DESTINATION csrc/core)
