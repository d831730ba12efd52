# TensorRT's C++ interface. Each release that programs can choose has a folder that is laid out as TensorRT's own is, with
# headers that state that release, and links to the library and the command line. TensorRT 8 has a library of its own,
# since its extents have 32 bits.
include(CheckLanguage)
check_language(CXX)
if(SKBUILD OR NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE) # so that one is found once it is installed
  return()
endif()
enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_C_COMPILER_LAUNCHER})
endif()
set(CMAKE_CXX_FLAGS_RELEASE -O1) # none of it is hot, and more only takes longer to compile

set(tensorrt_source ${CMAKE_CURRENT_LIST_DIR})
file(GLOB tensorrt_sources CONFIGURE_DEPENDS ${tensorrt_source}/*.cpp)
file(GLOB tensorrt_headers CONFIGURE_DEPENDS ${tensorrt_source}/include/*.h)

# The names differ from TensorRT's, so that a binary that was compiled against its headers never loads these.
function(add_tensorrt_library major folder)
  add_library(nvinfer_${major} SHARED ${tensorrt_sources})
  target_include_directories(nvinfer_${major} PUBLIC ${tensorrt_source}/include ${PROJECT_BINARY_DIR}/${folder}/include)
  target_link_libraries(nvinfer_${major} PRIVATE ferrule PkgConfig::JANSSON Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(nvinfer_${major} PRIVATE LINKER:-z,nodelete LINKER:--default-symver)
  file(RELATIVE_PATH libraries ${CMAKE_INSTALL_PREFIX}/lib/ferrule/${folder}/lib ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(nvinfer_${major} PROPERTIES
    PREFIX "" OUTPUT_NAME libferrule_nvinfer SUFFIX .so.${major}
    CXX_STANDARD 17 CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
    BUILD_RPATH "$ORIGIN/../.." INSTALL_RPATH "$ORIGIN;$ORIGIN/${libraries}")
  install(TARGETS nvinfer_${major} DESTINATION ${CMAKE_INSTALL_LIBDIR} OPTIONAL)
endfunction()

# Fills `root` with links, as it will lie at `place`, to the library in `libraries` and the command line in `programs`.
function(link_tensorrt_folder root place library libraries programs)
  file(MAKE_DIRECTORY ${root}/lib ${root}/bin)
  file(RELATIVE_PATH target ${place}/lib ${libraries}/${library})
  file(CREATE_LINK ${target} ${root}/lib/${library} SYMBOLIC)
  foreach(name nvinfer nvinfer_plugin nvinfer_vc_plugin nvinfer_lean nvinfer_dispatch nvonnxparser nvparsers)
    file(CREATE_LINK ${library} ${root}/lib/lib${name}.so SYMBOLIC)
  endforeach()
  file(RELATIVE_PATH target ${place}/bin ${programs}/ferrule)
  file(CREATE_LINK ${target} ${root}/bin/trtexec SYMBOLIC)
endfunction()

function(add_tensorrt_folder folder major minor patch library_major)
  set(built ${PROJECT_BINARY_DIR}/${folder})
  set(staged ${PROJECT_BINARY_DIR}/to-install/${folder})
  set(library libferrule_nvinfer.so.${library_major})
  configure_file(${tensorrt_source}/include/NvInferVersion.h.in ${built}/include/NvInferVersion.h @ONLY)
  foreach(header ${tensorrt_headers})
    configure_file(${header} ${built}/include COPYONLY)
  endforeach()
  # TensorRT spreads the same declarations over more headers.
  foreach(alias NvInferImpl NvInferPluginBase NvInferRuntimeCommon NvUtils)
    file(CONFIGURE OUTPUT ${built}/include/${alias}.h CONTENT "#include \"NvInferRuntime.h\"\n")
  endforeach()
  link_tensorrt_folder(${built} ${built} ${library} ${PROJECT_BINARY_DIR} ${PROJECT_BINARY_DIR})
  link_tensorrt_folder(${staged} ${CMAKE_INSTALL_PREFIX}/lib/ferrule/${folder} ${library}
    ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
  install(DIRECTORY ${built}/include ${staged}/lib ${staged}/bin DESTINATION lib/ferrule/${folder})
endfunction()

add_tensorrt_library(10 tensorrt)
add_tensorrt_library(8 tensorrt-8)
add_tensorrt_folder(tensorrt 10 16 0 10)
add_tensorrt_folder(tensorrt-8 8 6 1 8)
add_tensorrt_folder(tensorrt-11 11 1 0 10)
add_custom_target(tensorrt_folders DEPENDS nvinfer_10 nvinfer_8 ferrule_cli)
