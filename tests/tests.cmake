include(${CMAKE_CURRENT_LIST_DIR}/standin/standin.cmake)

# Each tests/unit/test_NAME.c is a cmocka program, linked with the folder's other files. One that includes
# standin.h is linked with the stand-in libraries too, which the product then finds already loaded.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB unit_tests CONFIGURE_DEPENDS tests/unit/test_*.c)
file(GLOB unit_support CONFIGURE_DEPENDS tests/unit/*.c)
list(REMOVE_ITEM unit_support ${unit_tests})
add_library(unit_support STATIC ${unit_support})
target_link_libraries(unit_support PUBLIC ferrule_core PkgConfig::CMOCKA)
target_compile_definitions(unit_support PUBLIC TESTS_FOLDER="${CMAKE_CURRENT_LIST_DIR}")

foreach(source IN LISTS unit_tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE unit_support)
  file(STRINGS ${source} uses_standin REGEX "#include \"standin.h\"")
  if(uses_standin)
    target_link_libraries(${name} PRIVATE -Wl,--no-as-needed standin_cuda standin_nvrtc)
    set_target_properties(${name} PROPERTIES BUILD_RPATH "") # or a real NVRTC there would be found first
  endif()
  # A test that defines __wrap_FUNCTION has the product call that instead.
  file(STRINGS ${source} wrappers REGEX "^[A-Za-z].*__wrap_[a-z_]+\\(")
  string(REGEX MATCHALL "__wrap_[a-z_]+" wrappers "${wrappers}")
  list(TRANSFORM wrappers REPLACE "__wrap_" "LINKER:--wrap=")
  target_link_options(${name} PRIVATE ${wrappers})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()
target_include_directories(test_driver_abi SYSTEM PRIVATE /usr/local/cuda/include)

include(${CMAKE_CURRENT_LIST_DIR}/fuzz/fuzz.cmake)
if(TARGET nvinfer_10 AND NOT FERRULE_SANITIZE)
  include(${CMAKE_CURRENT_LIST_DIR}/tensorrt/tensorrt.cmake)
endif()
