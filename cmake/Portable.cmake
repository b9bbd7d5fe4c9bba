# A build that runs on other machines: it takes nothing from this one at run time but glibc, libgcc_s and libgomp.
option(MOECHECK_PORTABLE "Link the C++ library statically, and leave out what needs MPI or ROCm, as ci/wheel does" OFF)
if(NOT MOECHECK_PORTABLE)
  return()
endif()

set(MOECHECK_DOWNLOAD all)
set(MOECHECK_HIP off)
set(CMAKE_DISABLE_FIND_PACKAGE_MPI ON)

# Our shared libraries are loaded beside other copies of libstdc++, so each keeps its own to itself.
add_link_options(-static-libstdc++ LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)

# The cuda backend looks for cuBLASLt in the toolkit that built it, which the user does not have.
function(moecheck_use_the_usual_cuda_folder)
  if(TARGET backend_cuda)
    get_target_property(definitions backend_cuda COMPILE_DEFINITIONS)
    list(TRANSFORM definitions REPLACE "^CUDA_LIBRARY_DIR=.*" "CUDA_LIBRARY_DIR=\"/usr/local/cuda/lib64\"")
    set_target_properties(backend_cuda PROPERTIES COMPILE_DEFINITIONS "${definitions}")
  endif()
endfunction()
cmake_language(DEFER CALL moecheck_use_the_usual_cuda_folder)
