# Writes OUTPUT, a C file that defines what src/cuda/codegen/embedded.h declares, from the files in INPUTS.
set(names "")
set(texts "")
set(arrays "")
set(index 0)
foreach(input IN LISTS INPUTS)
  get_filename_component(name "${input}" NAME)
  file(READ "${input}" hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const char text_${index}[] = {${bytes}0};\n")
  string(APPEND names "\"${name}\",")
  string(APPEND texts "text_${index},")
  math(EXPR index "${index} + 1")
endforeach()
file(WRITE "${OUTPUT}" "#include \"cuda/codegen/embedded.h\"\n${arrays}"
  "const char *const embedded_names[] = {${names}};\nconst char *const embedded_texts[] = {${texts}};\n"
  "const int embedded_count = ${index};\n")
