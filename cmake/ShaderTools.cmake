# Sets PACKMUL_GLSLC and PACKMUL_VULKAN_INCLUDE: what the user chose, else the system's if new
# enough, else the pinned ones in PACKMUL_TOOLS. Fails if there is nothing new enough.
#
# `cmake -DPACKMUL_TOOLS=DIR -P` on this file asks the same question without configuring a build.
cmake_policy(VERSION 3.22)

set(PACKMUL_GLSLC "${PACKMUL_GLSLC}" CACHE FILEPATH "Shader compiler; empty to search for one")
set(PACKMUL_VULKAN_INCLUDE "${PACKMUL_VULKAN_INCLUDE}" CACHE PATH
    "Folder that holds vulkan/vulkan_core.h; empty to search for one")

function(pm_check_glslc glslc problem)
  execute_process(
    COMMAND ${glslc} --target-env=vulkan1.2 -o - ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/probes/extensions.comp
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE errors)
  if(status EQUAL 0)
    set(${problem} "" PARENT_SCOPE)
  elseif(errors MATCHES "extension not supported: ([A-Za-z0-9_]+)")
    set(${problem} "is too old: it lacks ${CMAKE_MATCH_1}" PARENT_SCOPE)
  else()
    string(REGEX MATCH "^[^\n]+" first_error "${errors}${status}")
    set(${problem} "cannot compile a test shader: ${first_error}" PARENT_SCOPE)
  endif()
endfunction()

function(pm_check_vulkan_headers folder problem)
  set(header ${folder}/vulkan/vulkan_core.h)
  if(NOT EXISTS ${header})
    set(${problem} "has no vulkan/vulkan_core.h" PARENT_SCOPE)
    return()
  endif()
  file(STRINGS ${header} definition REGEX "^#define VK_KHR_cooperative_matrix ")
  if(definition)
    set(${problem} "" PARENT_SCOPE)
  else()
    set(${problem} "is too old: it lacks VK_KHR_cooperative_matrix" PARENT_SCOPE)
  endif()
endfunction()

# Leaves in `variable` its own value or, if it has none, the first candidate that passes `check`.
# A found path is not cached, so that a tool which is replaced or removed is searched for again.
function(pm_choose_tool variable description check)
  set(candidates ${ARGN})
  if(${variable})
    set(candidates ${${variable}})
  endif()
  set(report "")
  foreach(candidate IN LISTS candidates)
    cmake_language(CALL ${check} ${candidate} problem)
    if(NOT problem)
      message(STATUS "Using ${description} ${candidate}")
      set(${variable} ${candidate} PARENT_SCOPE)
      return()
    endif()
    string(APPEND report "  ${candidate} ${problem}\n")
  endforeach()
  message(FATAL_ERROR "Found no usable ${description}.\n${report}"
    "Run `make`, which installs a pinned version, or name a newer one with -D${variable}=PATH. "
    "-DPACKMUL_VULKAN=OFF builds without the Vulkan back end.")
endfunction()

function(pm_find_shader_tools)
  set(compilers "")
  set(headers "")
  find_program(system_glslc glslc HINTS $ENV{VULKAN_SDK}/bin NO_CACHE)
  find_path(system_headers vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include
            PATHS /usr/local/include /usr/include NO_CACHE)
  if(system_glslc)
    list(APPEND compilers ${system_glslc})
  endif()
  if(system_headers)
    list(APPEND headers ${system_headers})
  endif()
  if(EXISTS ${PACKMUL_TOOLS}/shaders/bin/glslc)
    list(APPEND compilers ${PACKMUL_TOOLS}/shaders/bin/glslc)
    list(APPEND headers ${PACKMUL_TOOLS}/shaders/include)
  endif()
  pm_choose_tool(PACKMUL_GLSLC "shader compiler" pm_check_glslc ${compilers})
  pm_choose_tool(PACKMUL_VULKAN_INCLUDE "Vulkan headers" pm_check_vulkan_headers ${headers})
  set(PACKMUL_GLSLC ${PACKMUL_GLSLC} PARENT_SCOPE)
  set(PACKMUL_VULKAN_INCLUDE ${PACKMUL_VULKAN_INCLUDE} PARENT_SCOPE)
endfunction()

pm_find_shader_tools()
