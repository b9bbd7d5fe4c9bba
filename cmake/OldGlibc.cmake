# What glibc 2.28 to 2.33 lack. With a later one, this file changes nothing.
include(CheckCXXSymbolExists)

check_cxx_symbol_exists(dlopen dlfcn.h MOECHECK_LIBC_IS_WHOLE)
if(NOT MOECHECK_LIBC_IS_WHOLE)  # before 2.34, these were libraries of their own
  string(APPEND CMAKE_C_STANDARD_LIBRARIES " -pthread -ldl -lrt")
  string(APPEND CMAKE_CXX_STANDARD_LIBRARIES " -pthread -ldl -lrt")
endif()

check_cxx_symbol_exists(sigabbrev_np string.h MOECHECK_LIBC_NAMES_SIGNALS)
if(NOT MOECHECK_LIBC_NAMES_SIGNALS)
  cmake_language(DEFER CALL target_compile_options moecheck_reports PRIVATE
                 -include${PROJECT_SOURCE_DIR}/cmake/sigabbrev_np.inc)
endif()
