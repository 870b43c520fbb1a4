# cmake -DSOURCES=files -DOUTPUT=file -P embed.cmake
#
# Joins the files, with #line marks for the compiler's messages, into a C array and its hash.
set(text "")
foreach(source IN LISTS SOURCES)
  get_filename_component(name ${source} NAME)
  file(READ ${source} content)
  string(APPEND text "#line 1 \"${name}\"\n${content}")
endforeach()
string(MD5 hash "${text}")
string(SUBSTRING ${hash} 0 16 hash)
string(HEX "${text}" bytes)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
file(WRITE ${OUTPUT} "#define KERNEL_SIGNATURE 0x${hash}U\n"
                     "static const char KERNEL_SOURCE[] = {${bytes}0};\n")
