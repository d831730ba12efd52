# The command line is a user of the library like any other: it sees the public headers alone. It has its own copy of
# the arenas, failures and files of src/base.
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
pkg_check_modules(ZIP REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(EXIF REQUIRED IMPORTED_TARGET libexif)

# The web page of --html, as the bytes of one file.
set(page_folder ${CMAKE_CURRENT_LIST_DIR}/page)
set(generated ${PROJECT_BINARY_DIR}/cli)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${page_folder}/page.html ${page_folder}/page.css ${page_folder}/page.js)
file(READ ${page_folder}/page.html page)
file(READ ${page_folder}/page.css style)
file(READ ${page_folder}/page.js script)
string(REPLACE "@style@" "${style}" page "${page}")
string(REPLACE "@script@" "${script}" page "${page}")
string(HEX "${page}" page)
string(REGEX REPLACE "(..)" "0x\\1," page "${page}")
file(CONFIGURE OUTPUT ${generated}/page.inc CONTENT "${page}\n")

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
foreach(name arena error file interrupt report table text)
  list(APPEND cli_sources ${PROJECT_SOURCE_DIR}/src/base/${name}.c)
endforeach()
add_executable(ferrule_cli ${cli_sources})
target_include_directories(ferrule_cli PRIVATE ${generated} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ferrule_cli
  PRIVATE ferrule PkgConfig::JANSSON PkgConfig::XXHASH PkgConfig::ZIP PkgConfig::EXIF JPEG::JPEG PNG::PNG Threads::Threads m)
set_target_properties(ferrule_cli PROPERTIES OUTPUT_NAME ferrule)
