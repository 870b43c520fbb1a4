# Each tests/DIR/test_NAME.c (cmocka) and tests/DIR/test_NAME.py (pytest) becomes a CTest test
# named DIR/test_NAME.c or DIR/test_NAME.py, with the label DIR.

# ASan slows a driver's compiler several times over, and cannot see into what it compiles. So the
# tests that do little else use this build: the programs below, and invoke.py's release=True.
set(PACKMUL_TEST_RELEASE ${PROJECT_BINARY_DIR} CACHE PATH
    "A finished build without sanitizers, for the tests that compile many kernels")
set(release_programs faults/test_endurance.c vulkan/test_amd_spills.c)
# Of these, only the cases on the GPU do, as a test of their own whose name ends in ":gpu".
set(release_on_the_gpu products/test_hard.c plan/test_invariance.c core/test_matrix_scales.c)

# These start first, so that the cores finish together.
set(longest_tests python/test_install.py metal/test_suite.py
                  cli/test_check.py products/test_properties.c cpu/test_foreign.py cli/test_gpt2.py
                  plugin/test_architectures.py plugin/test_llama.py
                  products/test_hard.c:gpu cli/test_bench.py
                  vulkan/test_amd_spills.c)

set(environment ${PROJECT_BINARY_DIR}/test-env.sh)
list(JOIN sanitizer_link_flags " " test_link_flags)
if(PACKMUL_VULKAN AND PACKMUL_GLSLC)
  set(require_vulkan "export PACKMUL_TEST_REQUIRE_VULKAN=1")
endif()
configure_file(${PROJECT_SOURCE_DIR}/cmake/test-env.sh.in ${environment} @ONLY)

function(pm_add_test name)
  get_filename_component(label ${name} DIRECTORY)
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/scripts/run-test ${environment} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 77 TIMEOUT 1800)
  list(FIND longest_tests ${name} rank)
  if(rank GREATER_EQUAL 0)
    math(EXPR cost "10000 - ${rank}")
    set_tests_properties(${name} PROPERTIES COST ${cost})
  endif()
endfunction()

add_library(test_base INTERFACE)
target_include_directories(test_base INTERFACE ${PROJECT_SOURCE_DIR}/src .)
target_compile_definitions(test_base INTERFACE PM_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_base INTERFACE command_parts packmul_static cmocka::cmocka)
if(PACKMUL_VULKAN_INCLUDE)
  target_include_directories(test_base SYSTEM INTERFACE ${PACKMUL_VULKAN_INCLUDE})
endif()

include(lavapipe/specializer.cmake)

# Sets `result` to the test files with this extension, less those of a back end that is left out.
function(pm_find_tests extension result)
  file(GLOB files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS */test_*.${extension})
  if(NOT PACKMUL_VULKAN)
    list(FILTER files EXCLUDE REGEX "^vulkan/")
  endif()
  # Their stand-ins need the Vulkan headers, glibc and the GNU linker's --wrap.
  if(NOT PACKMUL_VULKAN OR NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
    list(FILTER files EXCLUDE REGEX "^faults/")
  endif()
  if(APPLE) # The others need Linux's tools.
    list(FILTER files INCLUDE REGEX "^(core|cpu|files|formats|plan|products)/.*\\.c$")
  endif()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

# Sets `result` to a target with the helpers in `folder`, or to nothing if it has none.
function(pm_test_helpers folder result)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  list(FILTER sources EXCLUDE REGEX "/test_[^/]*$")
  set(target helpers_${folder})
  if(NOT sources)
    set(target "")
  elseif(NOT TARGET ${target})
    add_library(${target} OBJECT ${sources})
    target_link_libraries(${target} PRIVATE test_base)
  endif()
  set(${result} ${target} PARENT_SCOPE)
endfunction()

pm_test_helpers(support shared_helpers)

pm_find_tests(c programs)
foreach(source IN LISTS programs)
  get_filename_component(folder ${source} DIRECTORY)
  get_filename_component(name ${source} NAME_WE)
  set(release_program ${PACKMUL_TEST_RELEASE}/tests/${folder}/${name})
  if(source IN_LIST release_programs AND NOT PACKMUL_TEST_RELEASE STREQUAL PROJECT_BINARY_DIR)
    pm_add_test(${source} ${release_program})
    continue()
  endif()
  pm_test_helpers(${folder} helpers)
  add_executable(${folder}_${name} ${source})
  set_target_properties(${folder}_${name} PROPERTIES OUTPUT_NAME ${name}
                                                     RUNTIME_OUTPUT_DIRECTORY ${folder})
  target_link_libraries(${folder}_${name} PRIVATE ${helpers} ${shared_helpers} test_base)
  pm_add_test(${source} $<TARGET_FILE:${folder}_${name}>)
  if(source IN_LIST release_on_the_gpu AND NOT PACKMUL_TEST_RELEASE STREQUAL PROJECT_BINARY_DIR)
    pm_add_test(${source}:gpu ${release_program})
    set_property(TEST ${source}:gpu PROPERTY ENVIRONMENT "PACKMUL_TEST_FILTER=* on the GPU")
    set_property(TEST ${source} PROPERTY ENVIRONMENT "PACKMUL_TEST_LEAVE_OUT=* on the GPU")
  endif()
endforeach()

include(faults/faults.cmake)

if(TARGET copies_test_policy)
  target_sources(copies_test_policy PRIVATE ${PROJECT_SOURCE_DIR}/integrations/ggml/common/copy_policy.c)
  target_include_directories(copies_test_policy PRIVATE ${PROJECT_SOURCE_DIR}/integrations/ggml)
endif()

# fuzz/fuzz.py builds these with clang. Here they are only compiled, for the warnings and the linter.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*.c)
if(fuzz_sources)
  add_library(fuzz_targets OBJECT ${fuzz_sources})
  target_link_libraries(fuzz_targets PRIVATE test_base)
endif()

# cuda/test_declarations.py builds this example itself, and it is here for the same reason.
file(GLOB cuda_include ${PACKMUL_TOOLS}/cuda/lib/python3*/site-packages/nvidia/cu13/include)
if(cuda_include)
  add_library(example_cuda_engine OBJECT ${PROJECT_SOURCE_DIR}/examples/cuda_engine.c)
  target_include_directories(example_cuda_engine SYSTEM PRIVATE ${cuda_include})
  target_link_libraries(example_cuda_engine PRIVATE packmul)
endif()

# The plug-in's tests build these themselves, and they are here for the same reason.
if(PACKMUL_VULKAN_INCLUDE AND EXISTS ${PACKMUL_TOOLS}/llama.cpp/include/llama.h)
  add_library(plugin_test_programs OBJECT plugin/logits.c plugin/twin_card.c)
  target_include_directories(plugin_test_programs SYSTEM PRIVATE ${PACKMUL_VULKAN_INCLUDE}
                             ${PACKMUL_TOOLS}/llama.cpp/include)
endif()

include(cuda/emulator.cmake)
# plugin/test_cuda.py wraps it.
if(cuda_include AND TARGET cuda_emulator AND EXISTS ${PACKMUL_TOOLS}/llama.cpp/include/llama.h)
  add_library(stand_in_cuda MODULE plugin/stand_in_cuda.c)
  set_target_properties(stand_in_cuda PROPERTIES PREFIX lib OUTPUT_NAME ggml-cuda
                                                 LIBRARY_OUTPUT_DIRECTORY plugin)
  target_include_directories(stand_in_cuda PRIVATE ${PROJECT_SOURCE_DIR}/integrations/ggml)
  target_include_directories(stand_in_cuda SYSTEM PRIVATE ${cuda_include})
  target_link_libraries(stand_in_cuda PRIVATE cuda_emulator_driver -L${PACKMUL_TOOLS}/llama.cpp/bin
                                              ggml ggml-base)
endif()
include(metal/emulator.cmake)

pm_find_tests(py scripts)
foreach(script IN LISTS scripts)
  set(python python3)
  if(script MATCHES "^python/")
    set(python ${CMAKE_CURRENT_SOURCE_DIR}/python/python.sh)
  endif()
  pm_add_test(${script} ${python} -m pytest -rs --color=no -p no:cacheprovider
              ${CMAKE_CURRENT_SOURCE_DIR}/${script})
endforeach()
