# Sets JSONC_INCLUDE_DIR and JSONC_LIBRARY. The static archive is preferred if it can go into a
# shared library, so that packmul needs no json-c at run time.
find_path(JSONC_INCLUDE_DIR json-c/json_tokener.h)
find_library(JSONC_ARCHIVE libjson-c.a)

if(JSONC_ARCHIVE AND NOT JSONC_LIBRARY)
  include(CheckCSourceCompiles)
  include(CMakePushCheckState)
  cmake_push_check_state(RESET)
  set(CMAKE_REQUIRED_QUIET ON)
  set(CMAKE_REQUIRED_FLAGS -fPIC)
  set(CMAKE_REQUIRED_LINK_OPTIONS -shared LINKER:--no-undefined)
  set(CMAKE_REQUIRED_LIBRARIES ${JSONC_ARCHIVE} m)
  check_c_source_compiles("void *json_tokener_new(void); int main(void) { return !json_tokener_new(); }"
                          JSONC_ARCHIVE_IS_USABLE)
  cmake_pop_check_state()
endif()
if(JSONC_ARCHIVE_IS_USABLE)
  find_library(JSONC_LIBRARY libjson-c.a)
else()
  find_library(JSONC_LIBRARY json-c)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(JsonC REQUIRED_VARS JSONC_LIBRARY JSONC_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Install libjson-c-dev (`make` does).")
