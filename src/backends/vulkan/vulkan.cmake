# A shader has a variant only where a capability or its main loop differs, or where weights.glsl
# says so. All else is a specialization constant.
set(shaders ${CMAKE_CURRENT_LIST_DIR}/shaders)
function(add_fragment_shader name)
  pm_add_shader(packmul_objects ${name} SOURCE ${shaders}/fragment.comp DEFINES ${ARGN})
endfunction()
add_fragment_shader(fragment STAGED=0 FENCED=0 VECTOR_FORMATS=0)
add_fragment_shader(fragment_vectors STAGED=0 FENCED=0 PLAIN_FORMATS=0)
add_fragment_shader(fragment_fenced STAGED=0 FENCED=1 VECTOR_FORMATS=0)
add_fragment_shader(fragment_staged STAGED=1 VECTOR_FORMATS=0)
pm_add_shader(packmul_objects shallow SOURCE ${shaders}/shallow.comp DEFINES VECTOR_FORMATS=0)
foreach(name rowwise list prepare finish gather round probe pack)
  pm_add_shader(packmul_objects ${name} SOURCE ${shaders}/${name}.comp)
endforeach()
foreach(name list finish gather round pack)
  pm_add_shader(packmul_objects ${name}_wide SOURCE ${shaders}/${name}.comp
                DEFINES WIDE_ADDRESSES=1)
endforeach()
set(arithmetics f32 i8)
set(switches 0 1)
foreach(arithmetic integer_dot IN ZIP_LISTS arithmetics switches)
  pm_add_shader(packmul_objects tiled_${arithmetic} SOURCE ${shaders}/tiled.comp
                DEFINES INTEGER_DOT=${integer_dot})
  pm_add_shader(packmul_objects vector_${arithmetic} SOURCE ${shaders}/vector.comp
                DEFINES INTEGER_DOT=${integer_dot} SUBGROUPS=0)
  pm_add_shader(packmul_objects vector_${arithmetic}_subgroups SOURCE ${shaders}/vector.comp
                DEFINES INTEGER_DOT=${integer_dot} SUBGROUPS=1)
  pm_add_shader(packmul_objects tiled_${arithmetic}_wide SOURCE ${shaders}/tiled.comp
                DEFINES INTEGER_DOT=${integer_dot} WIDE_ADDRESSES=1)
  pm_add_shader(packmul_objects vector_${arithmetic}_wide SOURCE ${shaders}/vector.comp
                DEFINES INTEGER_DOT=${integer_dot} SUBGROUPS=0 WIDE_ADDRESSES=1)
endforeach()
target_compile_definitions(packmul_objects PRIVATE PM_HAVE_VULKAN)
