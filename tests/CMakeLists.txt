# Built on demand by tests/builds.py, and never installed.
include_directories(${PROJECT_SOURCE_DIR})

add_executable(driver native/driver.cpp)
target_link_libraries(driver PRIVATE ${CMAKE_DL_LIBS})

add_subdirectory(emulators/cuda)
add_subdirectory(emulators/ascend)
