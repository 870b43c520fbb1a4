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
