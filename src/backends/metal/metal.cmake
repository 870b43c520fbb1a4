# The kernels become one text, which the library holds and Metal compiles at run time.
set(metal_sources prelude.metal ../../gpu/layout.h ../../gpu/quotient.h
                  ../../gpu/numbering.h ../../glu.h interface.h
                  common.metal weights.metal tile.metal vector.metal rowwise.metal matrix.metal
                  auxiliary.metal rows.metal)
list(TRANSFORM metal_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/kernels/)
set(metal_folder ${PROJECT_BINARY_DIR}/metal)
add_custom_command(OUTPUT ${metal_folder}/kernels.inc
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${metal_sources}" -DOUTPUT=${metal_folder}/kernels.inc
          -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${metal_sources} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  COMMENT "Embedding the Metal kernels"
  VERBATIM)
target_sources(packmul_objects PRIVATE ${metal_folder}/kernels.inc)
target_include_directories(packmul_objects PRIVATE ${metal_folder})
