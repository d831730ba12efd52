# Triton looks for DIRECTORY/ferrule/libtriton_ferrule.so. The server that loads it supplies its own functions.
file(GLOB triton_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
add_library(triton_ferrule MODULE ${triton_sources})
target_link_libraries(triton_ferrule PRIVATE ferrule_adapter PkgConfig::JANSSON)
set_target_properties(triton_ferrule PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/triton/ferrule INSTALL_RPATH "$ORIGIN;$ORIGIN/../..")
install(TARGETS triton_ferrule DESTINATION ${CMAKE_INSTALL_LIBDIR}/triton/ferrule OPTIONAL)
