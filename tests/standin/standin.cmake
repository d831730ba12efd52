# The stand-in libcuda.so.1 and libnvrtc.so.13, in standin/ under the build folder. See docs/testing.md.
find_program(STANDIN_COMPILER g++ REQUIRED)
set(here ${CMAKE_CURRENT_LIST_DIR})

file(GLOB host_headers CONFIGURE_DEPENDS ${here}/kernel/*)
add_custom_command(OUTPUT standin_headers.c
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=standin_headers.c "-DINPUTS=${host_headers}"
    -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${host_headers} cmake/embed.cmake VERBATIM)

file(GLOB driver_sources CONFIGURE_DEPENDS ${here}/driver/*.c ${here}/machine/*.c)
add_library(standin_cuda SHARED ${driver_sources} ${here}/cubin.c)
# Kernels find the maths library through this one.
target_link_libraries(standin_cuda PRIVATE Threads::Threads ${CMAKE_DL_LIBS} -Wl,--no-as-needed m)
target_compile_options(standin_cuda PRIVATE -O2 -march=native -ffp-contract=fast -fno-strict-aliasing
  -fno-semantic-interposition -fcf-protection=none -fno-sanitize=thread)
set_target_properties(standin_cuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)

add_library(standin_nvrtc SHARED ${here}/nvrtc.c ${here}/cubin.c ${CMAKE_CURRENT_BINARY_DIR}/standin_headers.c)
target_link_libraries(standin_nvrtc PRIVATE PkgConfig::XXHASH ${CMAKE_DL_LIBS})
target_compile_definitions(standin_nvrtc PRIVATE STANDIN_COMPILER="${STANDIN_COMPILER}")
set_target_properties(standin_nvrtc PROPERTIES OUTPUT_NAME nvrtc SUFFIX .so.13)
add_dependencies(standin_nvrtc standin_cuda)

add_library(standin_cudart SHARED ${here}/cudart.c)
target_link_libraries(standin_cudart PRIVATE standin_cuda)
target_link_options(standin_cudart PRIVATE LINKER:-Bsymbolic-functions) # PyTorch loads the real one beside it
set_target_properties(standin_cudart PROPERTIES OUTPUT_NAME cudart LIBRARY_OUTPUT_DIRECTORY standin)

foreach(library standin_cuda standin_nvrtc)
  target_include_directories(${library} PUBLIC ${here} PRIVATE include src src/ir)
  target_link_options(${library} PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
  set_target_properties(${library} PROPERTIES LIBRARY_OUTPUT_DIRECTORY standin)
endforeach()
add_custom_target(standin DEPENDS standin_cuda standin_nvrtc standin_cudart)
