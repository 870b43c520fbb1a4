# The library holds the kernels' sources, which NVRTC compiles at run time.
file(GLOB cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*)
set(cuda_embedded ${PROJECT_BINARY_DIR}/cuda/cuda_kernels.inc)
set(cuda_compiler ${CMAKE_CURRENT_LIST_DIR}/nvrtc.c)
add_custom_command(OUTPUT ${cuda_embedded}
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${cuda_sources}" -DCOMPILER=${cuda_compiler}
          -DOUTPUT=${cuda_embedded} -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${cuda_sources} ${cuda_compiler} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  COMMENT "Embedding the CUDA kernels"
  VERBATIM)
target_sources(packmul_objects PRIVATE ${cuda_embedded})
set_source_files_properties(${cuda_compiler} PROPERTIES INCLUDE_DIRECTORIES
                                                        ${PROJECT_BINARY_DIR}/cuda)
