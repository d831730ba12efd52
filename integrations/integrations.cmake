# The adapters that are written in C, and what they share.
add_library(ferrule_adapter STATIC ${CMAKE_CURRENT_LIST_DIR}/common/shapes.c)
target_include_directories(ferrule_adapter PUBLIC ${CMAKE_CURRENT_LIST_DIR}/common)
target_link_libraries(ferrule_adapter PUBLIC ferrule Threads::Threads)

include(GNUInstallDirs)
include(${CMAKE_CURRENT_LIST_DIR}/onnxruntime/provider.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/triton/backend.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/tensorrt/tensorrt.cmake)
