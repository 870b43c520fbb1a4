# What a build by pip needs. It must not install system packages, so it names those that are
# missing. Shader tools that are missing or too old are fetched into the build folder.

function(pm_require_system_packages)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
  find_package(JsonC QUIET)
  set(missing "")
  if(NOT Python_Development.Module_FOUND)
    list(APPEND missing python3-dev)
  endif()
  if(NOT JsonC_FOUND)
    list(APPEND missing libjson-c-dev)
  endif()
  if(missing)
    list(JOIN missing " " missing)
    message(FATAL_ERROR "Building packmul needs headers that this system lacks. "
      "On Debian or Ubuntu, run this as root and try again:\n  apt-get install ${missing}\n"
      "A wheel that was built elsewhere needs none of them.")
  endif()
endfunction()

function(pm_has_shader_tools tools result)
  execute_process(
    COMMAND ${CMAKE_COMMAND} -DPACKMUL_TOOLS=${tools} -DPACKMUL_GLSLC=${PACKMUL_GLSLC}
            -DPACKMUL_VULKAN_INCLUDE=${PACKMUL_VULKAN_INCLUDE}
            -P ${PROJECT_SOURCE_DIR}/cmake/ShaderTools.cmake
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  string(COMPARE EQUAL "${status}" 0 usable)
  set(${result} ${usable} PARENT_SCOPE)
endfunction()

function(pm_fetch_shader_tools tools)
  file(STRINGS ${PROJECT_SOURCE_DIR}/scripts/setup pins REGEX "^shader_packages=")
  string(REGEX MATCHALL "[a-z-]+=[0-9.]+" pins "${pins}")
  list(JOIN pins " " shown)
  message(STATUS "This system's shader tools are missing or too old: fetching ${shown}")
  find_package(Python REQUIRED QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/scripts/conda_create.py ${tools}/shaders
            ${tools}/cache ${pins}
    RESULT_VARIABLE status ERROR_VARIABLE errors)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "The GPU kernels need a newer glslc and Vulkan headers than this system "
      "has, and ${shown} could not be fetched from conda-forge (exit status: ${status}).\n"
      "${errors}"
      "Do one of these:\n"
      "  Install a current Vulkan SDK, and set VULKAN_SDK.\n"
      "  Name your own tools: CMAKE_ARGS='-DPACKMUL_GLSLC=FILE -DPACKMUL_VULKAN_INCLUDE=DIR'\n"
      "  Build without Vulkan: CMAKE_ARGS=-DPACKMUL_VULKAN=OFF\n")
  endif()
endfunction()

pm_require_system_packages()
if(PACKMUL_VULKAN)
  pm_has_shader_tools(${PACKMUL_TOOLS} usable)
  # Tools that the user has named are not replaced: the search that follows says what they lack.
  if(NOT usable AND NOT (PACKMUL_GLSLC AND PACKMUL_VULKAN_INCLUDE))
    set(PACKMUL_TOOLS ${PROJECT_BINARY_DIR}/tools)
    pm_fetch_shader_tools(${PACKMUL_TOOLS})
  endif()
endif()
