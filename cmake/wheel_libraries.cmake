# Run at installation. Copies into the wheel the libraries that `program` needs and a bare system lacks, with the
# licence of each from where distributions keep it. Python itself needs glibc and zlib, so those are left out.
set(package $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/ferrule)
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|z|dl|pthread|rt)\\.so")
list(FILTER libraries EXCLUDE REGEX /libferrule[^/]*$)
foreach(library ${libraries})
  get_filename_component(file ${library} NAME)
  configure_file(${library} ${package}/lib/${file} COPYONLY)
  string(REGEX REPLACE "^lib([a-z]+).*" "\\1" name ${file})
  string(REPLACE crypto ssl name ${name}) # the package that holds it
  file(GLOB licences /usr/share/doc/lib${name}*/copyright /usr/share/licenses/*${name}*/*)
  if(NOT licences)
    message(WARNING "The licence of ${file} was not found: add it to the wheel before giving that to others")
  endif()
  foreach(licence ${licences})
    file(INSTALL ${licence} DESTINATION ${package}/licenses/${name} FOLLOW_SYMLINK_CHAIN)
  endforeach()
endforeach()
