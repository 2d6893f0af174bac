# What `cmake --install` gives: the programs, the protos, and the client library as the CMake
# package `rondo`. Included once all of their targets exist.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS rondo-server rondo)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/proto/rondo DESTINATION ${CMAKE_INSTALL_DATADIR}/rondo/proto
        FILES_MATCHING PATTERN *.proto)

# In the tree a header is "client/session.h", a name that a user's program may well have too. So it
# is installed as "rondo/client/session.h", and its own includes follow.
set(headers append_stream client controls credentials messages model pipeline reason retry session
            shared_memory snapshot tensor)
list(TRANSFORM headers PREPEND client/)
foreach(header IN LISTS headers ITEMS kernels/dtype)
  set(source ${PROJECT_SOURCE_DIR}/${header}.h)
  set(copy ${PROJECT_BINARY_DIR}/include/rondo/${header}.h)
  cmake_path(GET copy PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(
    OUTPUT ${copy}
    COMMAND sed -E "s,^#include \"(client|kernels|proto)/,#include \"rondo/\\1/," ${source} > ${copy}
    DEPENDS ${source}
    VERBATIM)
  list(APPEND copies ${copy})
endforeach()
add_custom_target(rondo_headers ALL DEPENDS ${copies})
install(DIRECTORY ${PROJECT_BINARY_DIR}/include/rondo TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/proto/reasons.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/rondo/proto)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/rondo)
set_target_properties(rondo_client PROPERTIES EXPORT_NAME client)
target_compile_features(rondo_client INTERFACE cxx_std_20)
install(TARGETS rondo_client rondo_kernels rondo_proto rondo_safetensors EXPORT rondo
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT rondo NAMESPACE rondo:: FILE rondo-targets.cmake DESTINATION ${package})
write_basic_package_version_file(rondo-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/rondo-config-version.cmake DESTINATION ${package})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/package-config.cmake DESTINATION ${package}
        RENAME rondo-config.cmake)
