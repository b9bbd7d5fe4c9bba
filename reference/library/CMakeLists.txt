# The reference as users link it: find_package(moecheck), then moecheck::reference.
add_library(moecheck_library SHARED reference.cpp)
target_link_libraries(moecheck_library PRIVATE moecheck_reference)
target_link_options(moecheck_library PRIVATE LINKER:--exclude-libs,ALL)
if(NOT MOECHECK_SANITIZE)  # their run-time library is in the program
  target_link_options(moecheck_library PRIVATE LINKER:--no-undefined)
endif()
target_compile_features(moecheck_library INTERFACE cxx_std_17)
target_sources(moecheck_library PUBLIC FILE_SET HEADERS BASE_DIRS ../include FILES ../include/moecheck/reference.h)
set_target_properties(moecheck_library PROPERTIES OUTPUT_NAME moecheck EXPORT_NAME reference SOVERSION 1)
add_dependencies(moecheck_runtime moecheck_library)

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moecheck)
write_basic_package_version_file(moecheckConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS moecheck_library EXPORT moecheck FILE_SET HEADERS
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT moecheck NAMESPACE moecheck:: FILE moecheckConfig.cmake DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/moecheckConfigVersion.cmake DESTINATION ${package_dir})
