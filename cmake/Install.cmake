# What `cmake --install` lays down. The pkg-config file and the CMake package find the prefix from
# their own location, so --prefix works and the result can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/packmul)
get_target_property(system_libraries packmul_objects INTERFACE_LINK_LIBRARIES)
# By name, since their folder has the version of this machine's compiler in it.
list(TRANSFORM system_libraries REPLACE "^/.*/lib(gomp|pthread)\\.[a-z]+$" "\\1")
foreach(library IN LISTS system_libraries)
  target_link_libraries(packmul_static INTERFACE $<INSTALL_INTERFACE:${library}>)
endforeach()

install(TARGETS packmul packmul_static EXPORT packmul
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS packmul_command)
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

install(EXPORT packmul NAMESPACE packmul:: FILE packmul-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(packmul-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/packmul-config.cmake ${PROJECT_BINARY_DIR}/packmul-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH include_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM system_libraries REPLACE "^Threads::Threads$" pthread)
list(TRANSFORM system_libraries PREPEND -l REGEX "^[^/]")
list(REMOVE_DUPLICATES system_libraries)
list(JOIN system_libraries " " private_libraries)
configure_file(cmake/packmul.pc.in packmul.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/packmul.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
