cmake_minimum_required(VERSION 3.22)
project(packmul VERSION 0.1.0 LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Unpacking is exact only if the compiler fuses no multiply and add on its own.
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -ffp-contract=off)
add_compile_definitions(_GNU_SOURCE)

find_package(Threads REQUIRED)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
add_library(packmul_objects OBJECT ${library_sources})
set_target_properties(packmul_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                 C_VISIBILITY_PRESET hidden)
target_include_directories(packmul_objects PUBLIC include PRIVATE src)
target_link_libraries(packmul_objects PUBLIC Threads::Threads m ${CMAKE_DL_LIBS})
include(src/backends/vulkan/vulkan.cmake OPTIONAL)

add_library(packmul SHARED)
add_library(packmul_static STATIC)
set_target_properties(packmul_static PROPERTIES OUTPUT_NAME packmul)
target_link_libraries(packmul PUBLIC packmul_objects)
target_link_libraries(packmul_static PUBLIC packmul_objects)

file(GLOB_RECURSE command_sources CONFIGURE_DEPENDS cli/*.c)
if(command_sources)
  add_executable(packmul_command ${command_sources})
  set_target_properties(packmul_command PROPERTIES OUTPUT_NAME packmul)
  target_include_directories(packmul_command PRIVATE cli)
  target_link_libraries(packmul_command PRIVATE packmul_static)
endif()
