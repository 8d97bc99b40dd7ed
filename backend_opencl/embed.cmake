# cmake -DOUTPUT=FILE.c -DSOURCES=A;B -P embed.cmake
# Writes each source as a C string named after it: prelude.cl becomes opencl_prelude_cl.
set(text "")
foreach(source IN LISTS SOURCES)
  get_filename_component(name ${source} NAME)
  string(MAKE_C_IDENTIFIER ${name} name)
  file(READ ${source} bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(APPEND text "const char opencl_${name}[] = {${bytes}0};\n")
endforeach()
file(WRITE ${OUTPUT} "${text}")
