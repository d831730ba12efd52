# It needs no test library, so that it can be built wherever there is a card.
add_executable(ferrule_stress ${CMAKE_CURRENT_LIST_DIR}/stress.c ${CMAKE_CURRENT_LIST_DIR}/cases.c)
target_link_libraries(ferrule_stress PRIVATE ferrule_core)
# A sanitizer holds on to freed memory.
string(COMPARE NOTEQUAL "${FERRULE_SANITIZE}" "" sanitized)
target_compile_definitions(ferrule_stress PRIVATE SANITIZED=${sanitized})
