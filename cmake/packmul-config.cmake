# Defines packmul::packmul (shared) and packmul::packmul_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/packmul-targets.cmake)
