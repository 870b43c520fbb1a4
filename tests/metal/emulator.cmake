# The Metal emulator, which tests load into ordinary programs. It compiles the kernels on first use.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()
set(emulator ${CMAKE_CURRENT_LIST_DIR}/emulator)
file(GLOB emulator_sources CONFIGURE_DEPENDS ${emulator}/*.c)
add_library(metal_emulator MODULE ${emulator_sources})
set_target_properties(metal_emulator PROPERTIES PREFIX "" OUTPUT_NAME emulator
                                                LIBRARY_OUTPUT_DIRECTORY metal)
target_include_directories(metal_emulator PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(metal_emulator PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(metal_emulator PRIVATE LINKER:-Bsymbolic-functions)
set_source_files_properties(${emulator}/threads.c PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-O2")

target_compile_definitions(metal_test_failures PRIVATE EMULATOR="$<TARGET_FILE:metal_emulator>")
add_dependencies(metal_test_failures metal_emulator)

# Compiled kernels are kept until the emulator's compiler changes.
set(signature "")
foreach(name abi.h metal_stdlib compile.py rules.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${emulator}/${name})
  file(MD5 ${emulator}/${name} hash)
  string(MD5 signature "${signature}${hash}")
endforeach()
string(SUBSTRING ${signature} 0 16 signature)
set_property(SOURCE ${emulator}/compiler.c PROPERTY COMPILE_DEFINITIONS
             EMULATOR_SIGNATURE=0x${signature}U EMULATOR_COMPILER="${emulator}/compile.py"
             EMULATOR_CACHE="${CMAKE_CURRENT_BINARY_DIR}/metal/kernels")
