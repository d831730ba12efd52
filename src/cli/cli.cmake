# The command line is a user of the library like any other: it sees the public header alone.
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)

file(GLOB cli_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
add_executable(ferrule_cli ${cli_sources})
target_link_libraries(ferrule_cli PRIVATE ferrule PkgConfig::JANSSON JPEG::JPEG PNG::PNG ZLIB::ZLIB Threads::Threads m)
set_target_properties(ferrule_cli PROPERTIES OUTPUT_NAME ferrule)
