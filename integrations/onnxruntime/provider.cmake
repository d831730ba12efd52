# The provider is built if ONNX Runtime's C headers, 1.24 or later, are found: in ONNXRUNTIME_ROOT or on the system.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_ep_c_api.h
  HINTS ${ONNXRUNTIME_ROOT} $ENV{ONNXRUNTIME_ROOT} ${PROJECT_SOURCE_DIR}/.venv/onnxruntime
  PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session onnxruntime onnxruntime/core/session)
if(ONNXRUNTIME_INCLUDE)
  file(STRINGS ${ONNXRUNTIME_INCLUDE}/onnxruntime_c_api.h onnxruntime_api REGEX "^#define ORT_API_VERSION")
  string(REGEX MATCH "[0-9]+" onnxruntime_api "${onnxruntime_api}")
endif()
if(NOT onnxruntime_api GREATER_EQUAL 24)
  return()
endif()

file(GLOB provider_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
add_library(ferrule_onnxruntime MODULE ${provider_sources})
target_include_directories(ferrule_onnxruntime SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_libraries(ferrule_onnxruntime PRIVATE ferrule_adapter PkgConfig::XXHASH)
set_target_properties(ferrule_onnxruntime PROPERTIES INSTALL_RPATH "$ORIGIN")
if(SKBUILD)
  add_dependencies(wheel_contents ferrule_onnxruntime)
  install(TARGETS ferrule_onnxruntime DESTINATION ferrule/lib COMPONENT wheel)
else()
  install(TARGETS ferrule_onnxruntime DESTINATION ${CMAKE_INSTALL_LIBDIR} OPTIONAL)
endif()
