# The CUDA emulator: a driver in cuda/driver/ and an NVRTC in cuda/nvrtc/, for LD_LIBRARY_PATH.
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  return()
endif()
include(${PROJECT_SOURCE_DIR}/tests/emulation/emulation.cmake)
set(emulator ${CMAKE_CURRENT_LIST_DIR}/emulator)
file(GLOB driver_sources CONFIGURE_DEPENDS ${emulator}/*.c)
list(REMOVE_ITEM driver_sources ${emulator}/nvrtc.c ${emulator}/verbose_nvrtc.c)

add_library(cuda_emulator_driver SHARED ${driver_sources})
set_target_properties(cuda_emulator_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                                      LIBRARY_OUTPUT_DIRECTORY cuda/driver)
# It switches stacks, which the sanitizers cannot follow.
target_compile_options(cuda_emulator_driver PRIVATE -fno-sanitize=all -O3 -mavx2 -mfma -mf16c
                                                    -fno-strict-aliasing)

add_library(cuda_emulator_nvrtc SHARED ${emulator}/nvrtc.c)
set_target_properties(cuda_emulator_nvrtc PROPERTIES OUTPUT_NAME nvrtc SOVERSION 13
                                                     LIBRARY_OUTPUT_DIRECTORY cuda/nvrtc)
target_compile_definitions(cuda_emulator_nvrtc PRIVATE EMULATOR_FOLDER="${emulator}"
                           EMULATOR_DRIVER="$<TARGET_FILE:cuda_emulator_driver>")

foreach(target cuda_emulator_driver cuda_emulator_nvrtc)
  pm_emulator(${target} CUDA ${CMAKE_CURRENT_BINARY_DIR}/cuda/kernels ${emulator}/abi.h
              ${emulator}/instructions.cuh)
  set_target_properties(${target} PROPERTIES C_VISIBILITY_PRESET hidden)
endforeach()

# The emulator's NVRTC only lends it the name of the library to load.
add_library(cuda_verbose_nvrtc MODULE ${emulator}/verbose_nvrtc.c)
set_target_properties(cuda_verbose_nvrtc PROPERTIES PREFIX "" OUTPUT_NAME verbose_nvrtc
                                                    LIBRARY_OUTPUT_DIRECTORY cuda SKIP_BUILD_RPATH ON)
target_link_libraries(cuda_verbose_nvrtc PRIVATE cuda_emulator_nvrtc ${CMAKE_DL_LIBS})

add_custom_target(cuda_emulator DEPENDS cuda_emulator_driver cuda_emulator_nvrtc cuda_verbose_nvrtc)
