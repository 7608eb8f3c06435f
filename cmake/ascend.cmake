file(GLOB MSF_ASCEND_KERNELS CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/ascend/kernels/*.cpp)
file(GLOB MSF_ASCEND_HOST CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/ascend/host/*.cpp)
if(NOT MSF_ASCEND)
  return()
endif()

set(ASCEND_CANN_PACKAGE_PATH "$ENV{ASCEND_HOME_PATH}")
find_file(MSF_ASCENDC_CMAKE ascendc.cmake NO_DEFAULT_PATH PATHS
  ${ASCEND_CANN_PACKAGE_PATH}/compiler/tikcpp/ascendc_kernel_cmake
  ${ASCEND_CANN_PACKAGE_PATH}/tools/tikcpp/ascendc_kernel_cmake
  ${ASCEND_CANN_PACKAGE_PATH}/${CMAKE_SYSTEM_PROCESSOR}-linux/tikcpp/ascendc_kernel_cmake)
if(NOT MSF_ASCENDC_CMAKE)
  message(FATAL_ERROR "MINDSPORE_FUSED_ASCEND=1 needs the CANN toolkit, and there is none at \
ASCEND_HOME_PATH ('${ASCEND_CANN_PACKAGE_PATH}'). Install it, and source its set_env.sh.")
endif()

if(NOT CMAKE_GENERATOR STREQUAL "Unix Makefiles")
  message(FATAL_ERROR "CANN's build works only with -G \"Unix Makefiles\", not ${CMAKE_GENERATOR}.")
endif()

set(SOC_VERSION "$ENV{SOC_VERSION}")
if(NOT SOC_VERSION MATCHES "^[Aa]scend910[Bb](1|2|2[Cc]|3|4|4-1)$")
  message(FATAL_ERROR "Set SOC_VERSION to your chip, from Ascend910B1 to Ascend910B4, as \
`npu-smi info` names it. It is '${SOC_VERSION}'.")
endif()

set(RUN_MODE npu)
set(ASCEND_KERNEL_LAUNCH_ONLY ON)  # The kernels' files hold no host code.
include(${MSF_ASCENDC_CMAKE})

# CANN installs its archive and its headers, which must stay out of the package.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cann)
ascendc_library(msf_ascend_kernels STATIC ${MSF_ASCEND_KERNELS})
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME package)
ascendc_include_directories(msf_ascend_kernels PRIVATE ${PROJECT_SOURCE_DIR}/csrc)

msf_kernel_library(msf_ascend ${MSF_ASCEND_HOST} csrc/ascend/chip.cpp)
target_compile_definitions(msf_ascend PRIVATE MSF_SOC_VERSION="${SOC_VERSION}")
target_link_libraries(msf_ascend PRIVATE msf_ascend_kernels)
install(TARGETS msf_ascend LIBRARY DESTINATION .)

# CANN's aclrtlaunch_<kernel>.h names the kernel's struct without declaring it.
file(GLOB argument_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/ascend/*arguments.h)
list(TRANSFORM argument_headers PREPEND -include)
target_compile_options(msf_ascend PRIVATE ${argument_headers})

# The glue works only with the MindSpore that compiled it, so that happens at first use.
install(DIRECTORY csrc/ascend/glue DESTINATION csrc/ascend)
install(DIRECTORY csrc/ascend csrc/core DESTINATION csrc
  FILES_MATCHING PATTERN *.h PATTERN host EXCLUDE PATTERN kernels EXCLUDE)
