# Builds everything with ASan and UBSan, each stopping the program at its first finding.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
add_compile_options(${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1)
add_link_options(${sanitizers})

# Recent kernels may load a position-independent program where an older ASan keeps its heap.
set(sanitizer_link_flags ${sanitizers})
if(NOT APPLE)
  add_link_options($<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-no-pie>)
  list(APPEND sanitizer_link_flags -no-pie)
endif()
