# The tests' Vulkan driver, around the pinned lavapipe. test-env.sh takes it once it is built.
set(prefix ${PACKMUL_TOOLS}/vulkan)
if(NOT PACKMUL_VULKAN_INCLUDE OR NOT EXISTS ${prefix}/lib/libvulkan_lvp.so)
  return()
endif()

add_library(lavapipe_specializer MODULE lavapipe/specializer.c lavapipe/llvm.c)
target_include_directories(lavapipe_specializer SYSTEM PRIVATE ${PACKMUL_VULKAN_INCLUDE}
                                                               ${prefix}/include)
# Programs without sanitizers load it too.
target_compile_options(lavapipe_specializer PRIVATE -fno-sanitize=all)
target_link_options(lavapipe_specializer PRIVATE -fno-sanitize=all LINKER:--no-as-needed)
target_link_libraries(lavapipe_specializer PRIVATE ${CMAKE_DL_LIBS} ${prefix}/lib/libvulkan_lvp.so
                      ${prefix}/lib/libSPIRV-Tools-opt.so ${prefix}/lib/libSPIRV-Tools.so)
add_dependencies(test_base lavapipe_specializer)

file(GLOB lavapipe_manifest ${prefix}/share/vulkan/icd.d/lvp_icd*.json)
file(READ ${lavapipe_manifest} manifest)
string(JSON manifest SET "${manifest}" ICD library_path [["./liblavapipe_specializer.so"]])
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/lavapipe_specializer.json "${manifest}")
