# cmake -DSOURCES=files -DCOMPILER=file -DOUTPUT=file -P embed.cmake
#
# Writes the files' names and texts as C arrays. Their hash also covers COMPILER, which holds the
# options that they are compiled with.
file(MD5 ${COMPILER} hash)
foreach(source IN LISTS SOURCES)
  get_filename_component(name ${source} NAME)
  file(READ ${source} bytes HEX)
  string(MD5 hash "${hash} ${name} ${bytes}")
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND names "\"${name}\",\n")
  string(APPEND texts "\"${bytes}\",\n")
endforeach()
string(SUBSTRING ${hash} 0 16 hash)
file(WRITE ${OUTPUT} "#define CUDA_SIGNATURE 0x${hash}U\n"
                     "static const char *const source_names[] = {\n${names}};\n"
                     "static const char *const source_texts[] = {\n${texts}};\n")
