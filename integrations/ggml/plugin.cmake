# libggml-packmul.so, the back end that llama.cpp loads from $GGML_BACKEND_PATH. It holds its own
# copy of the library, and finds ggml's functions at run time.
set(plugin ${CMAKE_CURRENT_LIST_DIR})
file(GLOB plugin_sources CONFIGURE_DEPENDS ${plugin}/*.c ${plugin}/common/*.c
     ${plugin}/cuda/*.c)
add_library(ggml_packmul MODULE ${plugin_sources})
set_target_properties(ggml_packmul PROPERTIES OUTPUT_NAME ggml-packmul C_VISIBILITY_PRESET hidden
                                              LINK_DEPENDS ${plugin}/exports.map)
target_include_directories(ggml_packmul PRIVATE ${plugin})
target_link_libraries(ggml_packmul PRIVATE packmul_static)
# ggml may close it while OpenMP's threads, or buffers of a static model, still need its code.
target_link_options(ggml_packmul PRIVATE LINKER:--version-script=${plugin}/exports.map
                                         LINKER:-z,nodelete)
# With the shared OpenMP library, so that it has the same threads as ggml.
target_compile_options(ggml_packmul PRIVATE ${openmp_flags})

# libpackmul-preload.so, which `packmul exec` preloads. Its name does not start with libggml-, where
# ggml looks for back ends. It gets into every program, so it has no sanitizers.
add_library(packmul_preload MODULE ${plugin}/preload.c)
set_target_properties(packmul_preload PROPERTIES OUTPUT_NAME packmul-preload
                                                 C_VISIBILITY_PRESET hidden)
target_compile_definitions(packmul_preload PRIVATE PLUGIN_FILE="$<TARGET_FILE_NAME:ggml_packmul>")
target_compile_options(packmul_preload PRIVATE -fno-sanitize=all)
target_link_options(packmul_preload PRIVATE -fno-sanitize=all)
target_link_libraries(packmul_preload PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(packmul_products ggml_packmul packmul_preload)

if(PACKMUL_VULKAN)
  file(GLOB plugin_gpu_sources CONFIGURE_DEPENDS ${plugin}/gpu/*.c)
  target_sources(ggml_packmul PRIVATE ${plugin_gpu_sources})
  target_compile_definitions(ggml_packmul PRIVATE PLUGIN_HAS_GPU)
  file(GLOB plugin_shaders CONFIGURE_DEPENDS ${plugin}/gpu/shaders/*.comp)
  foreach(source IN LISTS plugin_shaders)
    get_filename_component(name ${source} NAME_WE)
    pm_add_shader(ggml_packmul plugin_${name} SOURCE ${source})
  endforeach()
endif()
