# The Eigen product is built once for every processor, and on x86-64 once more for AVX2. Renaming Eigen's
# namespace keeps the linker from mixing the two builds' template instances.
function(cpu_product_build name)
  add_library(${name} OBJECT product.cpp)
  target_link_libraries(${name} PRIVATE Eigen3::Eigen)
  target_compile_definitions(${name} PRIVATE EIGEN_DONT_PARALLELIZE Eigen=Eigen_${name} PRODUCT_NAME=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(backend_cpu PRIVATE ${name})
endfunction()

moecheck_backend(cpu activation.cpp backend.cpp call.cpp collective.cpp dispatch.cpp expert_parts.cpp
                 grouped_rows.cpp host.cpp layer.cpp numbers.cpp operand.cpp parts.cpp quantizer.cpp router.cpp
                 scheme.cpp token_steps.cpp world.cpp)
target_link_libraries(backend_cpu PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_compile_definitions(backend_cpu PRIVATE BACKEND_VERSION="${PROJECT_VERSION}")
# Nothing reads the exception flags, so loops with selects may be vectorized.
target_compile_options(backend_cpu PRIVATE $<$<CONFIG:Release>:-O3> -fno-trapping-math)

cpu_product_build(product_baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  cpu_product_build(product_avx2 -mavx2 -mfma)
  target_compile_definitions(backend_cpu PRIVATE HAS_AVX2_PRODUCT)
endif()

# Loaded only under --ranks, so that cpu.so needs no libmpi. It must be of the same MPI as mpirun.
find_program(MOECHECK_MPICC NAMES mpicc.openmpi mpicc)
if(MOECHECK_MPICC)
  set(MPI_C_COMPILER ${MOECHECK_MPICC} CACHE FILEPATH "MPI compiler wrapper")
  find_package(MPI QUIET COMPONENTS C)
endif()
if(MPI_C_FOUND)
  add_library(cpu_exchange MODULE mpi/exchange.cpp)
  target_link_libraries(cpu_exchange PRIVATE MPI::MPI_C)
  target_compile_definitions(cpu_exchange PRIVATE OMPI_SKIP_MPICXX)
  set_target_properties(cpu_exchange PROPERTIES PREFIX "" INSTALL_RPATH_USE_LINK_PATH ON
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${MOECHECK_PRIVATE_DIR}/mpi)
  install(TARGETS cpu_exchange LIBRARY DESTINATION ${MOECHECK_PRIVATE_DIR}/mpi)
  add_dependencies(backend_cpu cpu_exchange)
endif()
