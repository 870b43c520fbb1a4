# What the wheel holds beside the Python files. Destinations are inside the package's folder.
if(APPLE)
  set(here @loader_path)
else()
  set(here $ORIGIN)
endif()

set(libraries packmul)
if(TARGET ggml_packmul)
  list(APPEND libraries ggml_packmul packmul_preload)
endif()
add_custom_target(packmul_wheel)
add_dependencies(packmul_wheel packmul_python packmul_command ${libraries})

# A wheel has no links, so the library's one file bears its soname.
set_target_properties(packmul PROPERTIES VERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(packmul_python PROPERTIES INSTALL_RPATH ${here}/lib)
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH ${here}/fallback)
install(TARGETS packmul_python DESTINATION . COMPONENT wheel)
install(TARGETS packmul_command DESTINATION bin COMPONENT wheel)
install(TARGETS ${libraries} LIBRARY DESTINATION lib COMPONENT wheel NAMELINK_SKIP)
install(DIRECTORY include/ DESTINATION include COMPONENT wheel)

function(pm_install_notice name package)
  install(FILES /usr/share/doc/${package}/copyright RENAME ${name}.txt OPTIONAL
          DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT wheel)
endfunction()
pm_install_notice(json-c libjson-c-dev)

# For machines that have no OpenMP runtime. The file keeps its soname, so where PyTorch or ggml has
# loaded a libgomp.so.1, the loader binds to that one and the process has a single set of threads.
if(OpenMP_gomp_LIBRARY AND NOT APPLE)
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} runtime)
  install(FILES ${runtime} RENAME libgomp.so.1 DESTINATION lib/fallback COMPONENT wheel)
  pm_install_notice(libgomp libgomp1)
  install(FILES /usr/share/common-licenses/GPL-3 OPTIONAL
          DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT wheel)
endif()
