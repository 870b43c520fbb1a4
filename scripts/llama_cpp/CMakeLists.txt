# llama.cpp as the plug-in's tests need it. scripts/setup configures this with SOURCE set to
# llama.cpp's source.
cmake_minimum_required(VERSION 3.22)
project(llama_cpp_for_tests C CXX)

foreach(option BUILD_SHARED_LIBS GGML_BACKEND_DL GGML_RPC LLAMA_BUILD_COMMON LLAMA_BUILD_TESTS
               LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER)
  set(${option} ON CACHE BOOL "")
endforeach()
foreach(option GGML_NATIVE GGML_CCACHE LLAMA_OPENSSL LLAMA_USE_PREBUILT_UI LLAMA_ALL_WARNINGS)
  set(${option} OFF CACHE BOOL "")
endforeach()
# The build is cached, so it must also run on the next machine. Any x86 machine of CI has AVX2.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  foreach(extension SSE42 AVX AVX2 BMI2 F16C FMA)
    set(GGML_${extension} ON CACHE BOOL "")
  endforeach()
endif()

# Only ggml is optimized, which is where the tests spend their time. The rest then builds faster.
set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
set(CMAKE_C_FLAGS_RELEASE "-O0 -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_subdirectory(${SOURCE} llama.cpp EXCLUDE_FROM_ALL)
target_compile_options(ggml-cpu PRIVATE -O3)
target_compile_options(ggml-base PRIVATE -O1)
target_compile_options(test-llama-archs PRIVATE -Og)
set_target_properties(mtmd PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)

# A linked build differs from a dynamic one in libggml alone, which then names its back ends instead
# of searching for them. So a second libggml gives the tests both kinds.
get_target_property(sources ggml SOURCES)
list(TRANSFORM sources PREPEND ${SOURCE}/ggml/src/)
add_library(ggml-linked SHARED ${sources})
get_target_property(soversion ggml SOVERSION)
set_target_properties(ggml-linked PROPERTIES OUTPUT_NAME ggml SOVERSION ${soversion}
                                             LIBRARY_OUTPUT_DIRECTORY bin/linked)
target_compile_features(ggml-linked PRIVATE cxx_std_17)
target_compile_definitions(ggml-linked PRIVATE GGML_BUILD GGML_SHARED GGML_USE_CPU GGML_USE_RPC)
target_link_directories(ggml-linked PRIVATE ${PROJECT_BINARY_DIR}/bin)
target_link_libraries(ggml-linked PRIVATE ggml-base :libggml-cpu.so :libggml-rpc.so ${CMAKE_DL_LIBS})
add_dependencies(ggml-linked ggml-cpu ggml-rpc)
