# The Python package goes to lib/moecheck/python. In a wheel it is the other way round (see pyproject.toml).
if(SKBUILD)
  install(FILES ${DLPACK_INCLUDE_DIR}/dlpack/dlpack.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/dlpack)
  return()
endif()

set(python_dir ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR}/python)
file(MAKE_DIRECTORY ${python_dir})
file(REAL_PATH ${python_dir} real_python_dir)
file(REAL_PATH moecheck real_package)
file(RELATIVE_PATH package_link ${real_python_dir} ${real_package})
file(CREATE_LINK ${package_link} ${python_dir}/moecheck SYMBOLIC)

install(DIRECTORY moecheck DESTINATION ${MOECHECK_PRIVATE_DIR}/python PATTERN __pycache__ EXCLUDE)
