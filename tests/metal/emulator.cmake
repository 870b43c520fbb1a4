# The Metal emulator, which tests load into ordinary programs. It compiles the kernels on first use.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()
include(${PROJECT_SOURCE_DIR}/tests/emulation/emulation.cmake)
set(emulator ${CMAKE_CURRENT_LIST_DIR}/emulator)
file(GLOB emulator_sources CONFIGURE_DEPENDS ${emulator}/*.c)
add_library(metal_emulator MODULE ${emulator_sources})
set_target_properties(metal_emulator PROPERTIES PREFIX "" OUTPUT_NAME emulator
                                                LIBRARY_OUTPUT_DIRECTORY metal)
target_compile_definitions(metal_emulator PRIVATE EMULATOR_COMPILER="${emulator}/compile.py")
pm_emulator(metal_emulator Metal ${CMAKE_CURRENT_BINARY_DIR}/metal/kernels ${emulator}/abi.h
            ${emulator}/metal_stdlib ${emulator}/compile.py ${emulator}/rules.py)
set_source_files_properties(${emulator}/threads.c PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-O2")

target_compile_definitions(metal_test_failures PRIVATE EMULATOR="$<TARGET_FILE:metal_emulator>")
add_dependencies(metal_test_failures metal_emulator)
