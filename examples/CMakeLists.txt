# A project of its own, which uses an installed packmul:
#
#     cmake -S examples -B out -DCMAKE_PREFIX_PATH=PREFIX && cmake --build out
cmake_minimum_required(VERSION 3.22)
project(packmul_examples C)

find_package(packmul 0.1 REQUIRED)
find_package(CUDAToolkit QUIET)
find_package(Vulkan)
set(PACKMUL_LIBRARY packmul::packmul CACHE STRING "Or packmul::packmul_static")
link_libraries(${PACKMUL_LIBRARY})

add_executable(first_product first_product.c)
add_executable(model_tensor model_tensor.c)
if(TARGET CUDA::cuda_driver)
  add_executable(cuda_engine cuda_engine.c)
  target_link_libraries(cuda_engine PRIVATE CUDA::cuda_driver)
endif()
if(Vulkan_FOUND)
  add_executable(vulkan_engine vulkan_engine.c)
  target_link_libraries(vulkan_engine PRIVATE Vulkan::Vulkan)
endif()
