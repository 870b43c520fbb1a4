# The Python extension. pip builds it for the wheel, and a build with tests lays out a package in
# python/ that PYTHONPATH can name.
if(NOT SKBUILD AND NOT PACKMUL_TESTS)
  return()
endif()
set(Python_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/packmul)
file(GLOB extension_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/native/*.c)
Python_add_library(packmul_python MODULE ${extension_sources})
target_link_libraries(packmul_python PRIVATE packmul)
# The stable ABI, so that one wheel serves Python 3.11 and all later ones.
target_compile_definitions(packmul_python PRIVATE Py_LIMITED_API=0x030B0000)
set_target_properties(packmul_python PROPERTIES OUTPUT_NAME _native SUFFIX .abi3.so
                      LIBRARY_OUTPUT_DIRECTORY ${package} C_VISIBILITY_PRESET hidden)

if(SKBUILD)
  include(${CMAKE_CURRENT_LIST_DIR}/wheel.cmake)
  return()
endif()
set(sources ${CMAKE_CURRENT_LIST_DIR}/packmul)
file(GLOB entries RELATIVE ${sources} CONFIGURE_DEPENDS ${sources}/*.py* ${sources}/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(entry IN LISTS entries ITEMS torch)
  file(CREATE_LINK ${sources}/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
