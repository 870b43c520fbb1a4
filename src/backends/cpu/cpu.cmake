# Only each instruction set's own file is compiled for it, so the library runs on any processor.
# Without its flags, such a file holds no kernels.
include(CheckCCompilerFlag)

function(pm_instruction_set name)
  list(JOIN ARGN " " flags)
  check_c_compiler_flag("${flags}" PACKMUL_COMPILES_${name})
  if(PACKMUL_COMPILES_${name})
    set_source_files_properties(${PROJECT_SOURCE_DIR}/src/backends/cpu/kernels/${name}.c
                                PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  pm_instruction_set(avx2 ${avx2_flags})
  pm_instruction_set(avx_vnni ${avx2_flags} -mavxvnni)
  pm_instruction_set(avx512_vnni ${avx2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  pm_instruction_set(dotprod -march=armv8.2-a+dotprod)
  pm_instruction_set(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

# Saved plans hold for these sources only.
file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backends/cpu/*.[ch])
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cpu_sources})
set(cpu_signature "")
foreach(source IN LISTS cpu_sources)
  file(MD5 ${source} hash)
  string(MD5 cpu_signature "${cpu_signature}${hash}")
endforeach()
string(SUBSTRING ${cpu_signature} 0 16 cpu_signature)
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/backends/cpu/device.c
                            PROPERTIES COMPILE_DEFINITIONS PM_CPU_SIGNATURE=0x${cpu_signature})

# In the kernels, checks of every pointer and the tracking of variables would double the time of a
# sanitized build and its tests. AddressSanitizer still sees every access.
if(PACKMUL_SANITIZE)
  file(GLOB kernel_sources ${PROJECT_SOURCE_DIR}/src/backends/cpu/kernels/*.c)
  list(APPEND kernel_sources ${PROJECT_SOURCE_DIR}/src/backends/reference/product.c)
  set_property(SOURCE ${kernel_sources} APPEND PROPERTY COMPILE_OPTIONS
               -g1 -fno-sanitize=alignment,null,pointer-overflow,object-size)
endif()
