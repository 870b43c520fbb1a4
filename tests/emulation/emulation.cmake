include_guard()

# Gives an emulator's target the shared code. Its compiled kernels are kept in `cache` until one of
# the files that follow changes.
function(pm_emulator target name cache)
  set(signature "")
  foreach(file IN LISTS ARGN)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
    file(MD5 ${file} hash)
    string(MD5 signature "${signature}${hash}")
  endforeach()
  string(SUBSTRING ${signature} 0 16 signature)
  set(shared ${PROJECT_SOURCE_DIR}/tests/emulation)
  target_sources(${target} PRIVATE ${shared}/cache.c ${shared}/fibers.c ${shared}/settings.c)
  target_include_directories(${target} PRIVATE ${shared} ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE EMULATOR_NAME="${name}" EMULATOR_CACHE="${cache}"
                                               EMULATOR_SIGNATURE=0x${signature}U)
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
endfunction()
