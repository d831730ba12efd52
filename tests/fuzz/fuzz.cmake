# Each fuzz_NAME.c is a test, which replays its seeds and a fixed series of their mutations. With FERRULE_FUZZ_SECONDS
# set, which needs Clang, it is a libFuzzer program instead and runs for that long: see `make fuzz`.
set(FERRULE_FUZZ_SECONDS "" CACHE STRING "How long each libFuzzer target runs")

# The command line's own objects, of which a target links those that it needs.
add_library(fuzz_cli STATIC "$<FILTER:$<TARGET_OBJECTS:ferrule_cli>,EXCLUDE,/main\\.c>")
add_dependencies(fuzz_cli ferrule_cli)
set_target_properties(fuzz_cli PROPERTIES LINKER_LANGUAGE C)
target_include_directories(fuzz_cli INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_cli INTERFACE $<TARGET_PROPERTY:ferrule_cli,LINK_LIBRARIES>)

add_library(fuzz_mutate STATIC ${CMAKE_CURRENT_LIST_DIR}/mutate.c)
target_link_libraries(fuzz_mutate PUBLIC ferrule_core)

# A file may ask for much memory. It is then refused, as on a small machine, and the time goes to other files.
set(fuzz_allocator ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=64)

function(fuzz_target name library mutations)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/tests/)
  file(GLOB seeds CONFIGURE_DEPENDS ${ARGN})
  add_executable(fuzz_${name} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE ${library})
  set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  if(FERRULE_FUZZ_SECONDS)
    set(corpus ${PROJECT_BINARY_DIR}/corpus/${name})
    file(MAKE_DIRECTORY ${corpus})
    list(JOIN seeds "," seeds)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    set(arguments -max_total_time=${FERRULE_FUZZ_SECONDS} -timeout=25 -max_len=32768 -print_final_stats=1 -seed_inputs=${seeds}
      -artifact_prefix=${PROJECT_BINARY_DIR}/${name}- ${corpus})
  else()
    target_sources(fuzz_${name} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/replay.c)
    set(arguments ${mutations} ${seeds})
  endif()
  add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${arguments} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(fuzz_${name} PROPERTIES ENVIRONMENT ${fuzz_allocator})
  set_property(GLOBAL APPEND PROPERTY fuzz_targets fuzz_${name})
endfunction()

fuzz_target(model fuzz_mutate 80 cases/*/model.onnx fuzz/seeds/models/*.onnx fuzz/seeds/*.pb)
fuzz_target(engine fuzz_mutate 500 stored/*.engine stored/plan-*.bin)
fuzz_target(caches ferrule_core 500 stored/*.cache fuzz/seeds/*.cache)
fuzz_target(arrays fuzz_cli 2000 fuzz/seeds/*.np?)
fuzz_target(shapes fuzz_cli 2000 fuzz/seeds/*.shapes)
get_property(fuzz_targets GLOBAL PROPERTY fuzz_targets)
add_custom_target(fuzzers DEPENDS ${fuzz_targets})
