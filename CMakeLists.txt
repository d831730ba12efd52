cmake_minimum_required(VERSION 3.20)
project(ferrule VERSION 0.1.0 LANGUAGES C)

option(FERRULE_TESTS "Build the tests and the stand-in driver" ON)
option(FERRULE_WERROR "Treat warnings as errors" OFF)
option(FERRULE_COVERAGE "Count the lines of src that run, for gcov" OFF)
set(FERRULE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_FLAGS_RELEASE -O2)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_BUILD_RPATH ${PROJECT_BINARY_DIR}/nvrtc) # where tools/setup.sh links the one that it installs
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -fno-math-errno -fno-trapping-math -fopenmp-simd $<$<BOOL:${FERRULE_WERROR}>:-Werror>)
# Clang warns of each simd loop that it leaves scalar.
add_compile_options($<$<C_COMPILER_ID:Clang>:-Wno-pass-failed>)
if(FERRULE_SANITIZE)
  add_compile_options(-fsanitize=${FERRULE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=${FERRULE_SANITIZE})
endif()
if(FERRULE_COVERAGE)
  add_link_options(--coverage LINKER:--exclude-libs=libgcov.a)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS src/*.cuh)
list(APPEND device_sources ${PROJECT_SOURCE_DIR}/src/ir/scalar_math.h)
add_custom_command(OUTPUT embedded.c
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=embedded.c "-DINPUTS=${device_sources}" -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_sources} cmake/embed.cmake VERBATIM)

# Everything but the faces. Unit tests link this archive; all else links the shared library.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER core_sources EXCLUDE REGEX "^${PROJECT_SOURCE_DIR}/src/cli/")
add_library(ferrule_core STATIC ${core_sources} ${CMAKE_CURRENT_BINARY_DIR}/embedded.c)
target_include_directories(ferrule_core PUBLIC include src)
target_link_libraries(ferrule_core
  PUBLIC PkgConfig::JANSSON PkgConfig::XXHASH Threads::Threads ${CMAKE_DL_LIBS} m)

# NVTX is headers alone. They come with the CUDA toolkit, or with NVIDIA's Python package.
file(GLOB nvtx_packages ${PROJECT_SOURCE_DIR}/.venv/nvtx/nvidia/*)
list(TRANSFORM CMAKE_PREFIX_PATH APPEND /nvidia/cu13 OUTPUT_VARIABLE nvtx_prefixes)
find_path(NVTX_INCLUDE nvtx3/nvToolsExt.h PATH_SUFFIXES include
  HINTS ${nvtx_prefixes} ${nvtx_packages} ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda)
if(NVTX_INCLUDE)
  set_source_files_properties(src/runtime/range.c PROPERTIES COMPILE_OPTIONS "-DFERRULE_NVTX;-isystem${NVTX_INCLUDE}")
else()
  message(WARNING "NVTX's headers were not found, so profilers will show no ranges: set NVTX_INCLUDE")
endif()

add_library(ferrule SHARED $<TARGET_OBJECTS:ferrule_core>)
target_include_directories(ferrule PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(ferrule PRIVATE ferrule_core)
# Worker threads outlive any call, so the library is never unloaded.
target_link_options(ferrule PRIVATE LINKER:-z,nodelete)
set_target_properties(ferrule PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

include(src/cli/cli.cmake OPTIONAL)
if(FERRULE_COVERAGE)
  foreach(target ferrule_core ferrule_cli)
    target_compile_options(${target} PRIVATE --coverage -fprofile-update=atomic)
  endforeach()
endif()
if(SKBUILD)
  include(cmake/wheel.cmake)
elseif(TARGET ferrule_cli)
  include(cmake/install.cmake)
endif()

include(integrations/integrations.cmake OPTIONAL)

add_executable(classify examples/classify.c)
target_link_libraries(classify PRIVATE ferrule)
add_library(circular_pad MODULE examples/circular_pad.c)
target_include_directories(circular_pad PRIVATE include)
target_link_libraries(circular_pad PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(circular_pad PROPERTIES PREFIX "")

include(tests/stress/stress.cmake)
if(FERRULE_TESTS)
  enable_testing()
  include(tests/tests.cmake)
endif()
