# cmake -DOUTPUT=FILE.c -DROOT=FOLDER -DSOURCES=A.cl;B.cl -P embed.cmake
#
# Embeds each source, whose path is given from backend_opencl/, as runtime/program.h describes. A
# file's quoted includes are resolved here, once for each program, so its text is stored only once.
cmake_minimum_required(VERSION 3.22)
set(INCLUDE "#include \"([^\"]+)\"")

# Appends to `order` what a file includes, and then the file.
function(visit path)
  file(STRINGS ${ROOT}/${path} lines REGEX "^${INCLUDE}")
  list(TRANSFORM lines REPLACE "${INCLUDE}" "\\1")
  foreach(included IN LISTS lines)
    if(NOT included IN_LIST order)
      visit(${included})
    endif()
  endforeach()
  set(order ${order} ${path} PARENT_SCOPE)
endfunction()

set(all "")
set(programs "")
foreach(source IN LISTS SOURCES)
  set(order "")
  visit(backend_opencl/${source})
  list(APPEND all ${order})
  list(TRANSFORM order REPLACE "[/.]" "_")
  list(JOIN order ", " texts)
  string(MAKE_C_IDENTIFIER ${source} name)
  string(APPEND programs "const char *const ${name}[] = {${texts}, 0};\n")
endforeach()

set(texts "")
list(REMOVE_DUPLICATES all)
foreach(path IN LISTS all)
  file(READ ${ROOT}/${path} text)
  string(REGEX REPLACE "${INCLUDE}" "" text "${text}")
  string(HEX "${text}" bytes)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(MAKE_C_IDENTIFIER ${path} name)
  string(APPEND texts "static const char ${name}[] = {${bytes}0};\n")
endforeach()
file(WRITE ${OUTPUT} "${texts}${programs}")
