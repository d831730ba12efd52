# The wheel's layout: the library and the command line lie inside the Python package. A wheel holds no links, so the
# library is installed under the name that the loader asks for. Its run path reaches NVIDIA's NVRTC wheels.
set_target_properties(ferrule PROPERTIES
  VERSION 0 INSTALL_RPATH "$ORIGIN;$ORIGIN/../../nvidia/cu13/lib;$ORIGIN/../../nvidia/cuda_nvrtc/lib")
set_target_properties(ferrule_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
target_link_options(ferrule_cli PRIVATE LINKER:--disable-new-dtags) # so that the path also serves libzip's own needs
install(TARGETS ferrule LIBRARY DESTINATION ferrule/lib COMPONENT wheel NAMELINK_SKIP)
install(TARGETS ferrule_cli DESTINATION ferrule/bin COMPONENT wheel)
install(FILES include/ferrule.h include/ferrule_device.h include/ferrule_network.h include/ferrule_plugin.h DESTINATION ferrule/include COMPONENT wheel)
install(CODE "set(program $<TARGET_FILE:ferrule_cli>)" COMPONENT wheel)
install(SCRIPT cmake/wheel_libraries.cmake COMPONENT wheel)
add_custom_target(wheel_contents DEPENDS ferrule_cli)
