moecheck_library(moecheck_confirm)
target_link_libraries(moecheck_confirm PUBLIC moecheck_reference PRIVATE OpenMP::OpenMP_CXX)
moecheck_tests(moecheck_confirm)

# The cuda backend has looked for a suitable nvcc.
if(TARGET backend_cuda)
  add_subdirectory(cuda)
endif()
