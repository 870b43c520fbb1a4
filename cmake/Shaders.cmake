# Finds a shader compiler and Vulkan headers that are new enough, and defines pm_add_shader.
include_guard(GLOBAL)
include(${CMAKE_CURRENT_LIST_DIR}/ShaderTools.cmake)

# pm_add_shader(TARGET NAME SOURCE file.comp [DEFINES A=1 ...] [OPTIMIZE])
#
# Compiles file.comp to shaders/NAME.spv.inc in the build folder: a braced initializer of uint32_t
# that TARGET's sources can #include. The Vulkan headers go on TARGET's include path as well.
function(pm_add_shader target name)
  cmake_parse_arguments(PARSE_ARGV 2 shader OPTIMIZE SOURCE DEFINES)
  if(NOT shader_SOURCE OR shader_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR
      "usage: pm_add_shader(TARGET NAME SOURCE file.comp [DEFINES A=1 ...] [OPTIMIZE])")
  endif()
  get_filename_component(source ${shader_SOURCE} ABSOLUTE)
  list(TRANSFORM shader_DEFINES PREPEND -D OUTPUT_VARIABLE flags)
  if(shader_OPTIMIZE)
    list(APPEND flags -O)
  endif()

  set(folder ${CMAKE_BINARY_DIR}/shaders)
  set(output ${folder}/${name}.spv.inc)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${output}
    COMMAND ${PACKMUL_GLSLC} --target-env=vulkan1.2 -mfmt=c ${flags}
            -MD -MF ${output}.d -o ${output} ${source}
    DEPENDS ${source} ${PACKMUL_GLSLC}
    DEPFILE ${output}.d
    COMMENT "Compiling shader ${name}"
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
  target_include_directories(${target} PRIVATE ${folder})
  target_include_directories(${target} SYSTEM PRIVATE ${PACKMUL_VULKAN_INCLUDE})
endfunction()
