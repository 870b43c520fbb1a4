# The stand-ins in this folder take the place of functions that the static library calls.
if(TARGET helpers_faults)
  target_link_options(helpers_faults INTERFACE LINKER:--wrap=dlsym,--wrap=write,--wrap=fsync,--wrap=rename
                      LINKER:--wrap=json_tokener_parse_ex)
endif()
