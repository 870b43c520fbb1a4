# Installs the plug-in, and tells `packmul plugin-path` the way there from the installed command.
include(GNUInstallDirs)
file(RELATIVE_PATH libraries_from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/plugin.c PROPERTIES
                            COMPILE_DEFINITIONS LIBRARIES_FROM_COMMAND="${libraries_from_command}")
if(TARGET ggml_packmul)
  install(TARGETS ggml_packmul packmul_preload LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
